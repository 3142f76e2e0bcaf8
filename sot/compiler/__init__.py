"""Compiles primitive graphs to machine code."""
