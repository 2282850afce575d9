"""Cross-validation: one run a fold, and their results together."""
