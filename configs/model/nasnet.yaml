backbone: nasnetamobile
side: 224
weights: random # timm has no ImageNet weights for it
