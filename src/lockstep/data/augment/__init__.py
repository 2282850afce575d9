"""What happens to a training image between its file and the network."""
