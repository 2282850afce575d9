"""Reads a data set as it is, and gives its splits as `Samples`."""
