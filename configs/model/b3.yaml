backbone: efficientnet_b3.ra2_in1k
side: 300
