"""Divides a graph into partitions for generated code, and statements for Paddle's kernels."""
