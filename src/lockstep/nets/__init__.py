"""Networks, their weights, and the model folder that stores both."""
