"""The `row_map` primitive: its rules, partitioning and lowering."""
