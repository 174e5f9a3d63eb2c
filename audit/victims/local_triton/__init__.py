"""NVIDIA's tritonserver as a child process, with no container."""
