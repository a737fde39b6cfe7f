"""A Llama-style decoder, whose reductions are either this library's or plain JAX."""

from __future__ import annotations

import dataclasses
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from safetensors.flax import load_file

import pallas_reduce as pr

Parameters = dict[str, Any]
Cache = list[tuple[Array, Array]]
_EMBEDDING = "model.embed_tokens.weight"
_GROUP = 32
SAMPLING = {"temperature": 0.7, "top_p": 0.9}


@dataclasses.dataclass(frozen=True)
class Reductions:
    rms_norm: Callable[..., Array]
    softmax: Callable[..., Array]
    gemv: Callable[..., Array]
    linear_cross_entropy: Callable[..., Array]
    sample: Callable[..., Array]


def _rms_norm(x: Array, scale: Array, *, epsilon: float) -> Array:
    h = x.astype("float32")
    return (h * lax.rsqrt((h * h).mean(-1, keepdims=True) + epsilon) * scale).astype(x.dtype)


def _softmax(x: Array, *, where: Array) -> Array:
    return jax.nn.softmax(x.astype("float32"), where=where).astype(x.dtype)


def _dequantized(w: Array, scales: Array) -> Array:
    groups = w.astype("float32").reshape(*scales.shape, -1)
    return (groups * scales[..., None]).reshape(w.shape)


def _gemv(w: Array, x: Array, *, scales: Array | None) -> Array:
    w = w if scales is None else _dequantized(w, scales).astype(x.dtype)
    return jnp.einsum("mk,...k->...m", w, x, preferred_element_type="float32").astype(x.dtype)


def _linear_cross_entropy(x: Array, weight: Array, labels: Array) -> Array:
    logits = jnp.matmul(x, weight, preferred_element_type="float32")
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def _sample(key: Array, logits: Array, *, temperature: float, top_p: float) -> Array:
    scaled = logits.astype("float32") / temperature
    ranked = jnp.sort(scaled, descending=True)
    mass = jax.nn.softmax(ranked)
    last = jnp.where(mass.cumsum() - mass < top_p, ranked, jnp.inf).min()
    return jax.random.categorical(key, jnp.where(scaled >= last, scaled, -jnp.inf))


FUSED = Reductions(pr.rms_norm, pr.softmax, pr.gemv, pr.linear_cross_entropy, pr.sample)
PLAIN = Reductions(_rms_norm, _softmax, _gemv, _linear_cross_entropy, _sample)


def output_table(parameters: Parameters) -> Any:
    """`[classes, width]`. Most small models share it with their embedding."""
    return parameters.get("lm_head.weight", parameters[_EMBEDDING])


def _embedded(table: Any, tokens: Array) -> Array:
    if isinstance(table, tuple):
        return _dequantized(*(part[tokens] for part in table))
    return table[tokens]


def quantize(parameters: Parameters, dtype: str) -> Parameters:
    """Each matrix as (integers, one scale for each group of a row), rounded to nearest."""
    limits = jnp.iinfo(dtype)

    @jax.jit
    def quantized(w: Array) -> tuple[Array, Array]:
        groups = w.astype("float32").reshape(len(w), -1, math.gcd(w.shape[1], _GROUP))
        # The largest magnitude becomes the most negative integer, so that all of them are used.
        extreme = jnp.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
        scales = jnp.where(extreme == 0, 1, extreme / limits.min).astype(w.dtype)
        values = jnp.clip(jnp.round(groups / scales), limits.min, limits.max)
        return values.astype(dtype).reshape(w.shape), scales[..., 0]

    return {name: quantized(w) if w.ndim == 2 else w for name, w in parameters.items()}


@dataclasses.dataclass(frozen=True)
class Llama:
    """Runs one sequence. A matrix among the parameters may be quantized."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    ops: Reductions = FUSED

    def _linear(self, weight: Any, x: Array) -> Array:
        w, scales = weight if isinstance(weight, tuple) else (weight, None)
        return self.ops.gemv(w, x, scales=scales) if len(x) == 1 or scales is not None else x @ w.T

    def _rotate(self, x: Array, positions: Array) -> Array:
        rates = self.rope_theta ** (-jnp.arange(0, self.head_size, 2) / self.head_size)
        angles = positions[:, None, None] * rates
        (a, b) = jnp.split(x, 2, -1)
        cos = jnp.cos(angles)
        sin = jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def _attend(self, q: Array, k: Array, v: Array, positions: Array) -> Array:
        q = q.reshape(len(q), self.kv_heads, -1, self.head_size) * self.head_size**-0.5
        visible = jnp.arange(len(k)) <= positions[:, None]
        weights = self.ops.softmax(jnp.einsum("tgrd,sgd->grts", q, k), where=visible)
        return jnp.einsum("grts,sgd->tgrd", weights, v).reshape(len(q), -1)

    def hidden(
        self, parameters: Parameters, tokens: Array, start: Any = 0, cache: Cache | None = None
    ) -> tuple[Array, Cache]:
        table = parameters[_EMBEDDING]
        positions = start + jnp.arange(len(tokens))
        updated = []
        final = parameters["model.norm.weight"]
        x = _embedded(table, tokens).astype(final.dtype)
        for i in range(self.layers):
            prefix = f"model.layers.{i}."
            p = {
                name.split(".")[-2]: w for name, w in parameters.items() if name.startswith(prefix)
            }
            h = self.ops.rms_norm(x, p["input_layernorm"], epsilon=self.epsilon)
            q, k, v = (
                self._linear(p[f"{n}_proj"], h).reshape(len(x), -1, self.head_size) for n in "qkv"
            )
            q = self._rotate(q, positions)
            k = self._rotate(k, positions)
            if cache is not None:
                k, v = (
                    lax.dynamic_update_slice_in_dim(*pair, start, 0)
                    for pair in zip(cache[i], (k, v), strict=True)
                )
                updated.append((k, v))
            x += self._linear(p["o_proj"], self._attend(q, k, v, positions))
            h = self.ops.rms_norm(x, p["post_attention_layernorm"], epsilon=self.epsilon)
            gated = jax.nn.silu(self._linear(p["gate_proj"], h)) * self._linear(p["up_proj"], h)
            x += self._linear(p["down_proj"], gated)
        return self.ops.rms_norm(x, final, epsilon=self.epsilon), updated

    def logits(self, parameters: Parameters, hidden: Array) -> Array:
        return self._linear(output_table(parameters), hidden)

    def loss(self, parameters: Parameters, tokens: Array) -> Array:
        head = output_table(parameters)
        return self.ops.linear_cross_entropy(
            self.hidden(parameters, tokens[:-1])[0], head.T, tokens[1:]
        ).mean()

    def perplexity(self, parameters: Parameters, tokens: Array) -> Array:
        logits = self.logits(parameters, self.hidden(parameters, tokens[:-1])[0])
        return jnp.exp(pr.cross_entropy(logits, tokens[1:]).mean())

    def train(
        self, parameters: Parameters, tokens: Array, rate: float = 2e-3
    ) -> tuple[Parameters, Array]:
        loss, gradients = jax.value_and_grad(self.loss)(parameters, tokens)
        return jax.tree.map(lambda w, g: w - rate * g, parameters, gradients), loss

    def generate(
        self, parameters: Parameters, prompt: Array, count: int, key: Array | None = None
    ) -> Array:
        """Decodes one token at a time, through the prompt too, and returns the new tokens.

        With a key it samples, and without one it is greedy.
        """
        length = len(prompt) + count
        dtype = parameters["model.norm.weight"].dtype
        empty = jnp.zeros((length, self.kv_heads, self.head_size), dtype)

        def step(i: Array, state: tuple[Array, Cache]) -> tuple[Array, Cache]:
            tokens, cache = state
            hidden, cache = self.hidden(parameters, tokens[i][None], i, cache)
            logits = self.logits(parameters, hidden)[0]
            if key is None:
                chosen = jnp.argmax(logits)
            else:
                chosen = self.ops.sample(jax.random.fold_in(key, i), logits, **SAMPLING)
            following = jnp.where(i + 1 < len(prompt), tokens[i + 1], chosen.astype(tokens.dtype))
            return tokens.at[i + 1].set(following), cache

        start = jnp.pad(prompt, (0, count)), [(empty, empty)] * self.layers
        return lax.fori_loop(0, length - 1, step, start)[0][len(prompt) :]


def load(folder: pathlib.Path) -> tuple[Llama, Parameters]:
    config = json.loads((folder / "config.json").read_text())
    extras = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
    if config.get("model_type") != "llama" or extras:
        raise ValueError(
            f"{folder}: only Llama models without biases or rope scaling can run here."
        )
    heads = config["num_attention_heads"]
    model = Llama(
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        epsilon=config["rms_norm_eps"],
        rope_theta=float(config.get("rope_parameters", config)["rope_theta"]),
    )
    return model, load_file(folder / "model.safetensors")
