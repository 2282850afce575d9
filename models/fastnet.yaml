# Six convolutions behind a whitening layer, at widths that take a third of fastnet_wide's time.
family: fastnet
widths: [48, 96, 128]
pool_size: 3  # the maps' sides are odd, so windows of 2 would drop the last row and column
logit_scale: 0.06
