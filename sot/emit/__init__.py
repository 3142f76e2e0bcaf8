"""Generates the code that replaces a frame."""
