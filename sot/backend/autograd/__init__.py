"""Connects generated code to Paddle's autograd engine."""
