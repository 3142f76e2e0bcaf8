"""Symbolic values and the side effects of their mutations."""
