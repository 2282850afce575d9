"""Annotation files, words, and the cache of a detector's outputs."""
