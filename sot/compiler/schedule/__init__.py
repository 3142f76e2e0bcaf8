"""Decides which nodes are materialized, which loops compute them, and which of those share a
kernel."""
