# Wide ResNet 28-10 (Zagoruyko and Komodakis 2016).
family: preact_resnet
blocks: 4
widen: 10
