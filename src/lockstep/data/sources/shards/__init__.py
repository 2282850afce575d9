"""WebDataset shards: tar files in which a sample is the members that share a name."""
