"""Everything private to Paddle that sot uses: names, C++ symbols, offsets and patches."""
