backbone: vgg16.tv_in1k
side: 224
