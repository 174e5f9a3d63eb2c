"""The default attack. `attack` starts it, `search` works on one image, and `batching` runs many side by side."""
