"""Checking the operations against NumPy in float64, on the device at hand."""
