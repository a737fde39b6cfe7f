"""What `explain` reports about a step."""
