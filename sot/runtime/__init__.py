"""Translates frames, and decides which to cache and which to run eagerly."""
