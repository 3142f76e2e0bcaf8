"""Runs a frame's instructions on symbolic values, without mutating real objects."""
