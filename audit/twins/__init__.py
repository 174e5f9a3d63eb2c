"""Differentiable local copies of the audited models, one file per family."""
