"""Searches for a patch. The twin proposes, and the victim judges."""
