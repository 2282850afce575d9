"""What is done with a trained image model: scoring, predicting, exporting and reviewing data."""
