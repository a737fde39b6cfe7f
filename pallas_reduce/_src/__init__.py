"""The implementation. Only the names in `pallas_reduce` itself are public."""
