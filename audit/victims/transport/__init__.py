"""Reaching an endpoint: credentials, deadlines, retries and the rate limit."""
