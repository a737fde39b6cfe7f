"""The tests that need an NVIDIA GPU. They use only JAX and NumPy."""
