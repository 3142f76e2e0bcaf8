"""Symbolic sizes and numbers, and the guards on them."""
