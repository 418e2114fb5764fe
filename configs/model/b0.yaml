backbone: efficientnet_b0.ra_in1k
side: 224
