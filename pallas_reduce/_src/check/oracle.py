"""Each operation and its gradients in NumPy float64, with the bounds that results must keep.

A formula takes the axes, the mask, the cotangent and the operands, all of one rank. It returns the
result and then the gradient of each float operand.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_reduce._src.ir import dtypes

Axes = tuple[int, ...]
Values = Any  # A NumPy array, or a Python number or bool.


@dataclasses.dataclass(frozen=True)
class Expected:
    """A float64 value, and what its bound depends on.

    Attributes:
      terms: the size of the largest term, where terms cancel.
      slack: scales the bound.
      is_logarithm: whether it has the logarithm of a sum, so that its bound near 0 is absolute.
    """

    value: Values
    terms: Values = None
    slack: Values = 1.0
    is_logarithm: bool = False

    def excess(self, got: np.ndarray | Array) -> float:
        """The worst error as a multiple of its bound. NaN and infinities must match exactly."""
        dtype = got.dtype
        got = np.asarray(got).astype(np.float64).reshape(np.shape(self.value))
        if not dtypes.is_float(dtype):
            return 0.0 if np.array_equal(got, self.value) else np.inf
        info: Any = jnp.finfo(dtype)
        unit = {4: 1e-5, 8: 1e-13}.get(dtype.itemsize, float(info.eps))
        size = np.abs(self.value)
        size = size if self.terms is None else 2 * np.fmax(size, self.terms)
        # float16 keeps its subnormals, which are float32's normal numbers. The others may flush.
        floor = float(info.smallest_subnormal if dtype == dtypes.FLOAT16 else 2 * info.tiny)
        with np.errstate(all="ignore"):
            allowed = unit * size * self.slack + floor
            if self.is_logarithm:
                allowed = np.maximum(allowed, min(unit, 1e-5))
            ratio = np.abs(got - self.value) / allowed
            rounded = np.asarray(self.value).astype(dtype).astype(np.float64)
        same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
        return float(np.where(same, 0, np.nan_to_num(ratio, nan=np.inf)).max(initial=0))


def _sum(x: Values, axes: Axes, mask: Values = True) -> Values:
    return np.where(mask, x, 0).sum(axes, keepdims=True)


def _mean(x: Values, axes: Axes, mask: Values) -> Values:
    return _sum(x, axes, mask) / _sum(np.ones_like(x), axes, mask)


def _largest(axes: Axes, *terms: Values) -> Values:
    return functools.reduce(np.fmax, map(np.abs, terms)).max(axes, keepdims=True)


def _weight_gradient(terms: Values, weight: Values, slack: Values = 1.0) -> Expected:
    dims = tuple(d for d, size in enumerate(weight.shape) if size == 1)
    total = terms.sum(dims, keepdims=True)
    return Expected(total, max(np.abs(terms).max(), np.abs(total).max()), np.max(slack))


def _log_probabilities(axes: Axes, mask: Values, x: Values) -> tuple[Values, Values]:
    peak = np.where(mask, x, -np.inf).max(axes, keepdims=True)
    log = np.log(_sum(np.exp(x - peak), axes, mask))
    return np.where(mask, x - peak - log, -np.inf), peak + log


def softmax(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    p = np.exp(_log_probabilities(axes, mask, x)[0])
    inner = _sum(p * g, axes)
    return [Expected(p), Expected(p * (g - inner), _largest(axes, p * g, p * inner))]


def log_softmax(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    y, _ = _log_probabilities(axes, mask, x)
    back = np.exp(y) * _sum(g, axes, mask)
    g = g * mask
    return [Expected(y, is_logarithm=True), Expected(g - back, _largest(axes, g, back))]


def logsumexp(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    y, log = _log_probabilities(axes, mask, x)
    return [
        Expected(log, is_logarithm=True),
        Expected(g * np.exp(y), _largest(axes, g * np.exp(y))),
    ]


def cross_entropy(axes: Axes, mask: Values, g: Values, x: Values, label: Values) -> list[Expected]:
    y, _ = _log_probabilities(axes, True, x)
    target = np.indices(x.shape, sparse=True)[axes[0]] == label
    loss = Expected(-_sum(y, axes, target), is_logarithm=True)
    return [loss, Expected(g * (np.exp(y) - target), np.abs(g))]


def _expectation(axes: Axes, g: Values, p: Values, values: Values) -> tuple[Values, Expected]:
    """The mean of `values` under `p`, and its gradient for the logits of `p` with fixed values."""
    mean = _sum(p * values, axes)
    return mean, Expected(g * p * (values - mean), abs(g) * _largest(axes, p, p * values, p * mean))


def entropy(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    log_p, _ = _log_probabilities(axes, mask, x)
    value, dx = _expectation(axes, g, np.exp(log_p), -log_p)
    return [Expected(value, is_logarithm=True), dx]


def kl_divergence(axes: Axes, mask: Values, g: Values, x: Values, target: Values) -> list[Expected]:
    log_q, log_p = (_log_probabilities(axes, mask, logits)[0] for logits in (x, target))
    q = np.exp(log_q)
    p = np.exp(log_p)
    value, dtarget = _expectation(axes, g, p, log_p - log_q)
    dx = Expected(g * (q - p), _largest(axes, g * q, g * p))
    return [Expected(value, is_logarithm=True), dx, dtarget]


def js_divergence(axes: Axes, mask: Values, g: Values, x: Values, target: Values) -> list[Expected]:
    logs = [_log_probabilities(axes, mask, logits)[0] for logits in (x, target)]
    mixture = np.logaddexp(logs[0], logs[1]) - np.log(2)
    (a, dx), (b, dtarget) = (_expectation(axes, g / 2, np.exp(y), y - mixture) for y in logs)
    return [Expected((a + b) / 2, is_logarithm=True), dx, dtarget]


def center(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    back = mask * _sum(g, axes) / _sum(np.ones_like(x), axes, mask)
    y = Expected(x - _mean(x, axes, mask), _largest(axes, x))
    return [y, Expected(g - back, _largest(axes, g, back))]


def mean_normalize(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    mean = _mean(x, axes, mask)
    back = mask * _sum(g * x, axes) / _sum(x, axes, mask)
    return [Expected(x / mean), Expected((g - back) / mean, _largest(axes, g, back) / abs(mean))]


def _norm(
    axes: Axes, mask: Values, g: Values, x: Values, *weights: Values, centered: bool, epsilon: float
) -> list[Expected]:
    scale = weights[0] if weights else 1.0
    offset = weights[1] if weights[1:] else 0.0
    mean = _mean(x, axes, mask) if centered else 0.0
    factor = (_mean((x - mean) ** 2, axes, mask) + epsilon) ** -0.5
    unit = (x - mean) * factor
    h = g * scale
    slack = 1 + np.abs(mean) * factor
    back = mask * (unit * _sum(h * unit, axes) + (_sum(h, axes) if centered else 0.0))
    back /= _sum(np.ones_like(x), axes, mask)
    terms = _largest(axes, unit * scale, offset) if centered else None
    results = [
        Expected(unit * scale + offset, terms, slack),
        Expected((h - back) * factor, _largest(axes, h, back) * factor, slack),
    ]
    pairs = zip((g * unit, g), weights, strict=False)
    return results + [_weight_gradient(terms, weight, slack) for terms, weight in pairs]


layer_norm = functools.partial(_norm, centered=True, epsilon=1e-6)
rms_norm = functools.partial(_norm, centered=False, epsilon=1e-6)
standardize = functools.partial(_norm, centered=True, epsilon=1e-5)


def with_residual(norm: Callable[..., list[Expected]], dtype: np.dtype) -> Callable[..., Any]:
    """For the first result of `add_layer_norm` or `add_rms_norm`."""

    def added(
        axes: Axes, mask: Values, g: Values, x: Values, residual: Values, *weights: Values
    ) -> Any:
        total = (x + residual).astype(dtype).astype(np.float64)
        y, dx, *rest = norm(axes, mask, g, total, *weights)
        return [y, dx, dx, *rest]

    return added


def total(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    return [Expected(_sum(x, axes, mask)), Expected(g * mask * np.ones_like(x))]


def mean(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    ones = np.ones_like(x)
    return [Expected(_mean(x, axes, mask)), Expected(g * mask * ones / _sum(ones, axes, mask))]


def prod(axes: Axes, mask: Values, g: Values, x: Values) -> list[Expected]:
    y = np.where(mask, x, 1).prod(axes, keepdims=True)
    length = _sum(np.ones_like(x), axes)
    return [Expected(y, slack=length), Expected(g * mask * y / x, slack=length)]


def _variance(axes: Axes, mask: Values, g: Values, x: Values, *, root: bool) -> list[Expected]:
    deviation = mask * (x - _mean(x, axes, mask))
    y = _mean(deviation**2, axes, mask)
    dx = 2 * g * deviation / _sum(np.ones_like(x), axes, mask)
    if root:
        dx = np.where(y == 0, 0, dx / (2 * np.sqrt(y)))
        y = np.sqrt(y)
    return [Expected(y), Expected(dx, _largest(axes, dx))]


var = functools.partial(_variance, root=False)
std = functools.partial(_variance, root=True)


def extreme(axes: Axes, mask: Values, g: Values, x: Values, *, sign: int) -> list[Expected]:
    y = sign * np.where(mask, sign * x, -np.inf).max(axes, keepdims=True)
    tied = mask & (x == y)
    return [Expected(y), Expected(g * tied / _sum(tied, axes))]


def plain(reducer: Callable[..., Values]) -> Callable[..., list[Expected]]:
    """For a NumPy reducer over one axis, with no gradient."""
    return lambda axes, mask, g, x: [Expected(reducer(x, axes[0], keepdims=True))]


def gemv(axes: Axes, mask: Values, g: Values, w: Values, x: Values) -> list[Expected]:
    y = Expected(_sum(w * x, axes), _largest(axes, w * x))
    return [y, Expected(g * x), _weight_gradient(g * w, x)]
