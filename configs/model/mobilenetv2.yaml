backbone: mobilenetv2_100.ra_in1k
side: 224
