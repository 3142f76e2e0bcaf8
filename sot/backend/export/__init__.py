"""`paddle.jit.save` for what sot compiles: Paddle's own format, written from the captured graph."""
