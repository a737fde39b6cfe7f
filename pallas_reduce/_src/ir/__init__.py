"""A row program as plain data: nodes, their vocabulary, monoids and graphs."""
