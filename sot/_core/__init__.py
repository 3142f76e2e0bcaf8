"""The code that runs on each call, in Cython. It imports no other part of `sot`."""
