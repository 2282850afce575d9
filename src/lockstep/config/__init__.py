"""Typed settings and their parsing. Nothing here imports torch."""
