"""Random calls of each native operator, and their comparison with eager."""
