"""Sources, decoding, caches, sampling and augmentation. Nothing here knows of ranks or networks."""
