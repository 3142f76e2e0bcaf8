"""Break reasons, counters and reports."""
