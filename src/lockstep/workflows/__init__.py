"""Loops over whole runs: folds and sweeps. And the conversion of a timm command."""
