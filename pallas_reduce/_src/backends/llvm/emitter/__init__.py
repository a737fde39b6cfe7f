"""From a planned CPU kernel to LLVM IR."""
