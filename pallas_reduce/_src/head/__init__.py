"""The `head` primitive: a row function of `x @ weight`, run on a chunk of the logits at a time."""
