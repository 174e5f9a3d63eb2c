"""A model's files and weights, and the device that they go to."""
