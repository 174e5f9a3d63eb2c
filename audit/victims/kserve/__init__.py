"""Models that take and give named tensors, by the KServe v2 protocol."""
