"""The run folder, and all that is computed from it. Nothing here imports torch."""
