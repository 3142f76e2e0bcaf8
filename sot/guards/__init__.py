"""Sources and guards as data, and their lowering to guard programs."""
