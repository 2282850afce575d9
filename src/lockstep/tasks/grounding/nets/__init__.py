"""The frozen detectors, and the network that is trained on their outputs."""
