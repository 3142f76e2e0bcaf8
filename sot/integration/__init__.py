"""Connects sot to the entry points of Paddle: `to_static`, `save` and the profiler."""
