"""Visible photos to infrared style."""
