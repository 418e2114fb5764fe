backbone: efficientnet_b4.ra2_in1k
side: 380
