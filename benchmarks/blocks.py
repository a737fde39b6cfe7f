"""Blocks of models as their authors write them, in Flax and jax.numpy, with no call of ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

Struct = jax.ShapeDtypeStruct
Sizes = tuple[int, int, int]  # The batch, the tokens and the width.


def _dense(x: Array, width: int, *, bias: bool = True) -> Array:
    return nn.Dense(width, use_bias=bias, dtype=x.dtype, param_dtype=x.dtype)(x)


def _norm(kind: Any, x: Array, **options: Any) -> Array:
    return kind(dtype=x.dtype, param_dtype=x.dtype, **options)(x)


def _heads(x: Array, size: int = 64, *, bias: bool = True) -> list[Array]:
    return [_dense(x, x.shape[-1], bias=bias).reshape(*x.shape[:2], -1, size) for _ in "qkv"]


def _attend(q: Array, k: Array, v: Array, mask: Array | None = None, wide: bool = False) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    scores = (scores.astype("float32") if wide else scores) * q.shape[-1] ** -0.5
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


def _rotate(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** (-jnp.arange(half) / half)
    cos = jnp.cos(angles).astype(x.dtype)
    sin = jnp.sin(angles).astype(x.dtype)
    a = x[..., :half]
    b = x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _mlp(x: Array) -> Array:
    return _dense(nn.gelu(_dense(x, 4 * x.shape[-1])), x.shape[-1])


def _rms(x: Array) -> Array:
    wide = x.astype("float32")
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def llama(x: Array, qk_norm: bool = False) -> Array:
    width = x.shape[-1]
    q, k, v = _heads(_norm(nn.RMSNorm, x), 128, bias=False)
    if qk_norm:
        q = _norm(nn.RMSNorm, q)
        k = _norm(nn.RMSNorm, k)
    causal = jnp.tri(x.shape[1], dtype=bool)
    x += _dense(_attend(_rotate(q), _rotate(k), v, causal, wide=True), width, bias=False)
    h = _norm(nn.RMSNorm, x)
    gate, up = (_dense(h, width * 7 // 2, bias=False) for _ in range(2))
    return x + _dense(nn.silu(gate) * up, width, bias=False)


def bert(x: Array, lengths: Array) -> Array:
    is_token = jnp.arange(x.shape[1]) <= lengths[:, None, None, None]
    x = _norm(nn.LayerNorm, x + _dense(_attend(*_heads(x), is_token), x.shape[-1]))
    return _norm(nn.LayerNorm, x + _mlp(x))


def dit(x: Array, condition: Array) -> Array:
    width = x.shape[-1]
    modulation = iter(jnp.split(_dense(nn.silu(condition), 6 * width)[:, None], 6, -1))
    for branch in (lambda h: _dense(_attend(*_heads(h)), width), _mlp):
        shift, scale, gate = (next(modulation) for _ in range(3))
        h = _norm(nn.LayerNorm, x, use_bias=False, use_scale=False)
        x += gate * branch(h * (1 + scale) + shift)
    return x


def group_norm(x: Array, time: Array) -> Array:
    """A diffusion U-Net's residual block. Its 1x1 convolutions compile without cuDNN."""
    h = _dense(nn.silu(_norm(nn.GroupNorm, x)), x.shape[-1]) + time[:, None, None]
    return x + _dense(nn.silu(_norm(nn.GroupNorm, h)), x.shape[-1])


def _logits(x: Array) -> Array:
    return _dense(x, x.shape[-1] * 125 // 8, bias=False).astype("float32")


def lm_head(x: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(_logits(_norm(nn.RMSNorm, x)), labels)
    return (losses * (labels != 0)).sum() / (labels != 0).sum()


def shifted_loss(x: Array, labels: Array) -> Array:
    logits = _logits(x)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:, 1:]).mean()


def indexed_loss(x: Array, labels: Array) -> Array:
    log_p = jax.nn.log_softmax(_logits(x).reshape(labels.size, -1))
    return -log_p[jnp.arange(labels.size), labels.ravel()].mean()


def one_hot_loss(x: Array, labels: Array) -> Array:
    logits = _logits(x)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return -jnp.sum(targets * jax.nn.log_softmax(logits)) / labels.size


def distillation(x: Array) -> Array:
    teacher = lax.stop_gradient(jax.nn.log_softmax(_logits(x) / 2))
    student = jax.nn.log_softmax(_logits(_mlp(x)) / 2)
    return (jnp.exp(teacher) * (teacher - student)).sum(-1).mean()


def gated_norm(x: Array) -> Array:
    gated = _dense(x, x.shape[-1]) * nn.silu(_dense(x, x.shape[-1]))
    return _dense(_norm(nn.RMSNorm, gated), x.shape[-1])


def batch_norm(x: Array, time: Array) -> Array:
    h = _dense(x, x.shape[-1]).astype("float32")
    h = (h - h.mean((0, 1, 2))) * lax.rsqrt(h.var((0, 1, 2)) + 1e-5) * time[0] + time[1]
    return _dense(nn.relu(h).astype(x.dtype), x.shape[-1])


def dropout(x: Array) -> Array:
    h = nn.Dropout(0.1, deterministic=False)(_dense(x, x.shape[-1]), rng=jax.random.key(0))
    return _dense(_norm(nn.LayerNorm, x + h), x.shape[-1])


class _Layer(nn.Module):
    @nn.compact
    def __call__(self, x: Array, _: None = None) -> tuple[Array, None]:
        x += _dense(_attend(*_heads(_norm(nn.LayerNorm, x))), x.shape[-1])
        return x + _mlp(checkpoint_name(_norm(nn.LayerNorm, x), "norm")), None


def scan_and_remat(x: Array) -> Array:
    stack = nn.scan(nn.remat(_Layer), {"params": 0}, split_rngs={"params": True}, length=3)
    return stack()(x, None)[0]


def parallel(x: Array) -> Array:
    """As in GPT-J and PaLM."""
    h = _norm(nn.LayerNorm, x)
    return x + _dense(_attend(*_heads(h)), x.shape[-1]) + _mlp(h)


def jitted_layers(x: Array) -> Array:
    for _ in range(2):
        x, _ = nn.jit(_Layer)()(x)
    return x


def embedding(x: Array, labels: Array) -> Array:
    h = nn.Embed(32000, x.shape[-1], dtype=x.dtype, param_dtype=x.dtype)(labels) + x[0]
    h += _mlp(_norm(nn.LayerNorm, h))
    return _norm(nn.LayerNorm, h).mean(1)


def packed_norm(x: Array) -> Array:
    a, b = jnp.split(_dense(x, 2 * x.shape[-1]), 2, -1)
    return _dense(_rms(a * nn.silu(b)), x.shape[-1])


def norm_of_one_half(x: Array) -> Array:
    a, b = jnp.split(_dense(x, 2 * x.shape[-1], bias=False), 2, -1)
    return sum(_dense(h, x.shape[-1], bias=False) for h in (_norm(nn.RMSNorm, a), b))


def quantizer(x: Array) -> Array:
    groups = _rms(x).astype("float32").reshape(*x.shape[:2], -1, 128)
    scales = lax.stop_gradient(jnp.abs(groups).max(-1, keepdims=True) / 127)
    rounded = groups + lax.stop_gradient(jnp.round(groups / scales) * scales - groups)
    return _dense(rounded.reshape(x.shape).astype(x.dtype), x.shape[-1])


def grouped_queries(x: Array) -> Array:
    q, k, v = _heads(x)
    return jax.nn.dot_product_attention(q, k[:, :, :4], v[:, :, :4], is_causal=True)


def _tokens(sizes: Sizes, dtype: str) -> list[Struct]:
    return [Struct(sizes, dtype)]


def _with_lengths(sizes: Sizes, dtype: str) -> list[Struct]:
    return [Struct(sizes, dtype), Struct(sizes[:1], "int32")]


def _with_labels(sizes: Sizes, dtype: str) -> list[Struct]:
    return [Struct(sizes, dtype), Struct(sizes[:2], "int32")]


def _with_condition(sizes: Sizes, dtype: str) -> list[Struct]:
    return [Struct(sizes, dtype), Struct(sizes[::2], dtype)]


def _images(sizes: Sizes, dtype: str) -> list[Struct]:
    batch, side, channels = sizes
    return [Struct((batch, side, side, channels), dtype), Struct((batch, channels), dtype)]


@dataclasses.dataclass(frozen=True)
class Block:
    """`goal` bounds the bytes over plain JAX's in training: outside matrix products, and in all."""

    fn: Callable[..., Array]
    inputs: Callable[[Sizes, str], Sequence[Struct]]
    gpu_sizes: Sizes
    cpu_sizes: Sizes = (2, 256, 512)
    goal: tuple[float, float] = (1.02, 1.02)

    def build(self, sizes: Sizes, dtype: str) -> tuple[Callable[..., Array], list[Any]]:
        """A function of the parameters and the inputs, and their types."""
        fn = self.fn

        class Model(nn.Module):
            @nn.compact
            def __call__(self, *inputs: Array) -> Array:
                return fn(*inputs)

        inputs = self.inputs(sizes, dtype)
        parameters = jax.eval_shape(Model().init, jax.random.key(0), *inputs)
        return Model().apply, [parameters, *inputs]


_LAYER = (32, 512, 1024)
_HEAD = (4, 2048, 2048)
_IMAGES = dict(inputs=_images, gpu_sizes=(32, 32, 512), cpu_sizes=(4, 32, 256))
BLOCKS = {
    "Llama": Block(llama, _tokens, (8, 512, 4096), goal=(0.91, 0.96)),
    "BERT": Block(bert, _with_lengths, _LAYER, goal=(0.82, 0.92)),
    "DiT": Block(dit, _with_condition, (64, 256, 1152), goal=(0.90, 0.95)),
    "GroupNorm": Block(group_norm, **_IMAGES, goal=(0.73, 0.83)),
    "LM head": Block(lm_head, _with_labels, _HEAD, goal=(0.42, 0.61)),
    "loss of shifted logits": Block(shifted_loss, _with_labels, _HEAD),
    "loss by indexing": Block(indexed_loss, _with_labels, _HEAD),
    "smoothed one-hot loss": Block(one_hot_loss, _with_labels, _HEAD),
    "distillation": Block(distillation, _tokens, _HEAD),
    "gated norm": Block(gated_norm, _tokens, _LAYER),
    "BatchNorm": Block(batch_norm, **_IMAGES),
    "dropout and norm": Block(dropout, _tokens, _LAYER),
    "scan and remat": Block(scan_and_remat, _tokens, _LAYER),
    "parallel attention and MLP": Block(parallel, _tokens, _LAYER),
    "jitted layers": Block(jitted_layers, _tokens, _LAYER),
    "embedding and pooling": Block(embedding, _with_labels, _LAYER),
    "Llama with QK-norm": Block(lambda x: llama(x, qk_norm=True), _tokens, (8, 512, 4096)),
    "norm of slices": Block(packed_norm, _tokens, _LAYER),
    "norm of one half": Block(norm_of_one_half, _tokens, _LAYER),
    "quantizer": Block(quantizer, _tokens, _LAYER),
    "grouped queries": Block(grouped_queries, _tokens, _LAYER),
}
