backbone: mnasnet_100.rmsp_in1k
side: 224
