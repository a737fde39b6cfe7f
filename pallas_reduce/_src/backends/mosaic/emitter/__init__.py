"""From a planned GPU kernel to the code of one thread."""
