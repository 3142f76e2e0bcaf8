"""Decodes and encodes CPython bytecode. The only Python code that checks the interpreter
version."""
