"""Reading any jaxpr: the names of JAX's primitives, who reads what, and evaluation."""
