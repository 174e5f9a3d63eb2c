"""The derivative-free baselines of the paper's appendix B."""
