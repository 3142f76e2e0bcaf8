"""Reverse-mode differentiation of primitive graphs, and rematerialization."""
