# Wide ResNet 16-4 (Zagoruyko and Komodakis 2016).
family: preact_resnet
blocks: 2
widen: 4
