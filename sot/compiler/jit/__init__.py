"""Compiles LLVM IR for the host CPU, and links it into the process."""
