"""The LLVM IR builder, and vector code for loop nests and element-wise primitives."""
