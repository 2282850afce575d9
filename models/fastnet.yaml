# Seven convolutions behind a whitening layer: the network of the cifar10-fast recipe.
family: fastnet
widths: [32, 128, 192]
