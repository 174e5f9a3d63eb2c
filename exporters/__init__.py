"""From a twin to ONNX graphs in a Triton model repository, checked against PyTorch."""
