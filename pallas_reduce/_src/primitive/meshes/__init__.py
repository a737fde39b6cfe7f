"""A call on a mesh: each device's share, and the way through XLA's partitioner."""
