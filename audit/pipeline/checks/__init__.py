"""The self-checks, which tell a robust model from a broken audit."""
