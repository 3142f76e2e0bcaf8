"""Convolution and its weight gradient: direct, depthwise, transposed and Winograd."""
