"""A norm and a softmax at real size: their error, and how they run here and on an H100."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_reduce as pr


def step(x: Array, scale: Array, offset: Array) -> tuple[Array, Array]:
    normed = pr.layer_norm(x, scale, offset)
    return normed, pr.softmax(normed)


def loss(x: Array, scale: Array, offset: Array) -> Array:
    return step(x, scale, offset)[1][..., 0].sum()


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = (8, 512, 4096), (4096,), (4096,)
    args = [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]
    normed, probabilities = (np.asarray(y, np.float64) for y in jax.jit(step)(*args))

    x, scale, offset = (np.asarray(a, np.float64) for a in args)
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    exponentials = np.exp(normed - normed.max(-1, keepdims=True))
    errors = {
        "layer_norm": np.abs(normed - (unit * scale + offset))
        / np.abs(normed).max(-1, keepdims=True),
        "softmax": np.abs(probabilities * exponentials.sum(-1, keepdims=True) / exponentials - 1),
    }
    print(f"bfloat16{list(x.shape)} against float64. One unit in the last place is {2**-7:.1e}.")
    for name, error in errors.items():
        print(f"  {name}: the worst relative error is {error.max():.1e}")
        assert error.max() <= 2**-7

    gradient = jax.value_and_grad(loss, (0, 1, 2))
    print(f"\nForward and backward here:\n{pr.explain(gradient, *args)}")
    print(f"\nOn an H100:\n{pr.explain(gradient, *args, target='h100')}")


if __name__ == "__main__":
    main()
