"""Lowers statements to Paddle's static programs, for the static executor and for saving."""
