"""Fused CPU kernels: `blocks.py` finds their places, `operations.py` runs them, and `kernels.py` has the loops."""
