"""Compiling LLVM IR in this process, and calling it through XLA's FFI."""
