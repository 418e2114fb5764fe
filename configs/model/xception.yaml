backbone: legacy_xception.tf_in1k
side: 224
