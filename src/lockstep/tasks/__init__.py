"""What is learned. A task knows nothing of ranks, precision or checkpoints."""
