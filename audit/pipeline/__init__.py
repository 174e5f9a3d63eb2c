"""One audit. `run` has the order of its stages, and `image` what happens to each image."""
