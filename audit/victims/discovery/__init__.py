"""Asking an endpoint what it speaks and serves, and which of its models is meant."""
