# Luz et al.'s tables. `published` is Acc, SeC and +PC in percent; for table 4, parameters and MB.
title: EfficientNet-X (Luz et al.)
settings: [recipe=paper, rounds=20, recipe.validate=false, partition=pooled]
training_films: {normal: 7966, pneumonia: 5451, covid-19: 152}
test_films: {normal: 100, pneumonia: 100, covid-19: 31}
departures:
  - Backbones and ImageNet weights are timm's, which expect ImageNet's normalisation after scaling to [0, 1].
  - >-
    The plateau rule watches the training loss, since COVIDx has no validation split. The last epoch is kept. The
    authors' code sets a tenth or an eighth of the training set aside, and halves the rate when accuracy there stalls.
  - >-
    Added COVID-19 films are turned within 15° as the paper says, which blackens corners. The authors' code turns them
    within 1° and crops, and zooms only one in five.
tables:
  "4":
    title: Parameters, MACs and memory
    rows:
      b0: {name: B0-X, settings: [model=b0], published: [5330564, 21]}
      b1: {name: B1-X, settings: [model=b1], published: [7856232, 31]}
      b2: {name: B2-X, settings: [model=b2], published: [9177562, 36]}
      b3: {name: B3-X, settings: [model=b3], published: [12320528, 48]}
      b4: {name: B4-X, settings: [model=b4], published: [19466816, 76]}
      b5: {name: B5-X, settings: [model=b5], published: [30562520, 118]}
      mobilenet: {name: MobileNet, settings: [model=mobilenet], published: [4253864, 17]}
      mobilenetv2: {name: MobileNetV2, settings: [model=mobilenetv2], published: [3538984, 14]}
      resnet50: {name: ResNet50, settings: [model=resnet50], published: [25636712, 99]}
      vgg16: {name: VGG16, settings: [model=vgg16], published: [138357544, 528]}
      vgg19: {name: VGG19, settings: [model=vgg19], published: [143667240, 549]}
  "5":
    title: B0-X on three training sets
    rows:
      flat-raw: {name: "flat, raw", settings: [recipe.training_set=raw], published: [92.2, 67.7, 100]}
      flat-augmented: {name: "flat, augmented", settings: [recipe.training_set=augmented], published: [93.0, 83.8, 100]}
      flat-balanced: {name: "flat, balanced", published: [90.0, 93.5, 100]}
      hierarchical-raw:
        {name: "hierarchical, raw", settings: [hierarchy=hierarchical, recipe.training_set=raw], published: [54.1, 83.8, 100]}
      hierarchical-augmented:
        {name: "hierarchical, augmented", settings: [hierarchy=hierarchical, recipe.training_set=augmented], published: [90.4, 70.9, 91.6]}
      hierarchical-balanced: {name: "hierarchical, balanced", settings: [hierarchy=hierarchical], published: [85.7, 93.5, 82.8]}
  "6":
    title: Backbones, flat, on the balanced set
    rows:
      b0: {name: B0-X, settings: [model=b0], published: [90.0, 93.5, 100]}
      b1: {name: B1-X, settings: [model=b1], published: [91.8, 87.1, 100]}
      b2: {name: B2-X, settings: [model=b2], published: [90.0, 77.4, 100]}
      b3: {name: B3-X, settings: [model=b3], published: [93.9, 96.8, 100]}
      b4: {name: B4-X, settings: [model=b4], published: [93.0, 90.3, 93.3]}
      b5: {name: B5-X, settings: [model=b5], published: [92.2, 93.5, 90.6]}
      mobilenet: {name: MobileNet, settings: [model=mobilenet], published: [90.4, 83.8, 100]}
      mobilenetv2: {name: MobileNetV2, settings: [model=mobilenetv2], published: [90.0, 87.1, 96.4]}
      resnet50: {name: ResNet50, settings: [model=resnet50], published: [83.5, 70.9, 81.4]}
      vgg16: {name: VGG16, settings: [model=vgg16], published: [77.0, 67.7, 63.64]}
      vgg19: {name: VGG19, settings: [model=vgg19], published: [75.3, 77.4, 50.0]}
  "7":
    title: B3-X against COVID-Net
    rows:
      flat: {name: flat B3-X, settings: [model=b3], published: [93.9, 96.8, 100]}
      hierarchical: {name: hierarchical B3-X, settings: [model=b3, hierarchy=hierarchical], published: [93.5, 80.6, 100]}
      covid-net: {name: COVID-Net, quoted: true, published: [94.3, 96.8, 90.9]}
  "8":
    title: Trained on COVIDx, tested at another hospital
    test_films: {covid-19: 281, non-covid: 232}
    rows:
      b3: {name: B3-X, settings: [model=b3], published: [52.63, 55.43, 69.04]}
      densenet201: {name: DenseNet201, quoted: true, published: [45.22, 50.00, 20.49]}
      covid-net: {name: COVID-Net, quoted: true, published: [51.27, 41.64, 57.64]}
  ablation:
    title: B3 with and without the X head
    rows:
      with: {name: with the X head, settings: [model=b3], published: [93.9, 96.8, 100]}
      without: {name: without it, settings: [model=b3, model.head=linear], published: [91.77, 100, 74.19]}
