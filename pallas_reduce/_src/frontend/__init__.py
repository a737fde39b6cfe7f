"""From a Python function and its arguments to a call of `row_map` or `head`."""
