"""Proving GPU kernels with no GPU: an offline compiler, and an emulator for the PTX."""
