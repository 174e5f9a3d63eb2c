"""Image files as 8-bit frames, and the sets that they come in."""
