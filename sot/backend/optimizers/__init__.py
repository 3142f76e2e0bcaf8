"""The calls of a training step that come after `backward()`."""
