backbone: efficientnet_b5.sw_in12k_ft_in1k
side: 456
