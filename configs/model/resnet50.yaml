backbone: resnet50.a1_in1k
side: 224
