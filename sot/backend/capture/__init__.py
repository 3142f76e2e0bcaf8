"""Records the simulator's calls of Paddle in a graph."""
