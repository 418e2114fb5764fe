backbone: vgg19.tv_in1k
side: 224
