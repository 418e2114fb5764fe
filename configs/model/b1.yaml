backbone: efficientnet_b1.ra4_e3600_r240_in1k
side: 240
