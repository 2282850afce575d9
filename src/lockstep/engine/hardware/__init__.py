"""Processes, devices, kernels and signals. Nothing here knows of tasks or run folders."""
