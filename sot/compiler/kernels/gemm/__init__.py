"""Matrix multiplication: cache blocking, packing, the macro-kernel and microkernels."""
