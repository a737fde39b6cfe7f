"""Attention over a cache that comes in parts, merged with a running state through `initial`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_reduce as pr


@jax.jit
def split_attention(queries: Array, keys: list[Array], values: list[Array]) -> Array:
    """Each part updates the running peak, the sum of weights and the weighted values."""
    peak = jnp.full(len(queries), -jnp.inf)
    total = jnp.zeros(len(queries))
    mixed = jnp.zeros((len(queries), values[0].shape[-1]))
    for part_keys, part_values in zip(keys, values, strict=True):
        scores = jnp.matmul(queries, part_keys.T, precision="highest")
        previous = peak
        peak = pr.max(scores, -1, initial=peak)
        weights = jnp.exp(scores - peak[:, None])
        decay = jnp.exp(previous - peak)
        total = pr.sum(weights, -1, initial=total * decay)
        mixed = mixed * decay[:, None] + jnp.matmul(weights, part_values, precision="highest")
    return mixed / total[:, None]


def main() -> None:
    rng = np.random.default_rng(0)
    queries, keys, values = (rng.standard_normal((n, 64), np.float32) / 2 for n in (8, 5000, 5000))
    got = split_attention(queries, *(np.split(x, [1, 2048, 4097]) for x in (keys, values)))
    weights = np.exp(queries.astype(np.float64) @ keys.T)
    want = weights / weights.sum(-1, keepdims=True) @ values
    np.testing.assert_allclose(got, want, atol=1e-5)
    print(f"Four parts differ from unsplit attention by at most {np.abs(got - want).max():.1e}.")


if __name__ == "__main__":
    main()
