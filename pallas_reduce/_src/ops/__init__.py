"""The public operations, one file per family."""
