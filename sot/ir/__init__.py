"""The recorded graph of operators, and the graph of primitives that it is decomposed into."""
