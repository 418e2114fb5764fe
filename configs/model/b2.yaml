backbone: efficientnet_b2.ra_in1k
side: 260
