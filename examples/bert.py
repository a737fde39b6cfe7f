"""BERT with its masked-language-model head, in plain Flax. Nothing here knows this library."""

from __future__ import annotations

import json
import pathlib
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax
from flax.traverse_util import unflatten_dict
from jax import Array
from safetensors.flax import load_file

# Checkpoints call a norm's parameters by either pair of names.
_LEAF_NAMES = {"gamma": "scale", "beta": "bias"}


class Bert(nn.Module):
    """Its modules have the checkpoint's names. It computes in the dtype of its parameters."""

    layers: int
    heads: int
    width: int
    inner_width: int
    vocabulary: int
    positions: int
    epsilon: float

    def _norm(self, name: str, x: Array) -> Array:
        return nn.LayerNorm(self.epsilon, name=f"{name}.LayerNorm")(x)

    def _output(self, name: str, x: Array, residual: Array) -> Array:
        return self._norm(name, residual + nn.Dense(self.width, name=f"{name}.dense")(x))

    def _layer(self, name: str, x: Array, is_token: Array) -> Array:
        q, k, v = (
            nn.Dense(self.width, name=f"{name}.attention.self.{part}")(x).reshape(
                *x.shape[:2], self.heads, -1
            )
            for part in ("query", "key", "value")
        )
        attended = nn.dot_product_attention(q, k, v, mask=is_token[:, None, None])
        x = self._output(f"{name}.attention.output", attended.reshape(x.shape), x)
        inner = nn.Dense(self.inner_width, name=f"{name}.intermediate.dense")(x)
        return self._output(f"{name}.output", nn.gelu(inner, approximate=False), x)

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """The logits of each position. Token 0 is padding."""
        words = nn.Embed(self.vocabulary, self.width, name="bert.embeddings.word_embeddings")
        places = nn.Embed(self.positions, self.width, name="bert.embeddings.position_embeddings")
        segments = nn.Embed(2, self.width, name="bert.embeddings.token_type_embeddings")
        x = words(tokens) + places(jnp.arange(tokens.shape[1])) + segments(jnp.zeros_like(tokens))
        x = self._norm("bert.embeddings", x)
        for i in range(self.layers):
            x = self._layer(f"bert.encoder.layer.{i}", x, tokens != 0)
        x = nn.Dense(self.width, name="cls.predictions.transform.dense")(x)
        x = self._norm("cls.predictions.transform", nn.gelu(x, approximate=False))
        return words.attend(x) + self.param("cls.predictions.bias", nn.zeros, self.vocabulary)

    @nn.nowrap
    def loss(self, parameters: Any, tokens: Array, labels: Array) -> Array:
        logits = self.apply(parameters, tokens).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _as_in_flax(name: str, value: Array) -> tuple[tuple[str, ...], Array]:
    module, _, leaf = name.rpartition(".")
    if module == "cls.predictions":
        return (name,), value
    if leaf != "weight":
        return (module, _LEAF_NAMES.get(leaf, leaf)), value
    if module.endswith("embeddings"):
        return (module, "embedding"), value
    return ((module, "scale"), value) if value.ndim == 1 else ((module, "kernel"), value.T)


def load(folder: pathlib.Path) -> tuple[Bert, Any]:
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "bert":
        raise ValueError(f"{folder}: its model_type is {config.get('model_type')!r}, not 'bert'.")
    model = Bert(
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        width=config["hidden_size"],
        inner_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        epsilon=config["layer_norm_eps"],
    )
    unused = "bert.pooler", "cls.seq_relationship", "cls.predictions.decoder"
    weights = load_file(folder / "model.safetensors")
    pairs = (_as_in_flax(name, w) for name, w in weights.items() if not name.startswith(unused))
    return model, {"params": unflatten_dict(dict(pairs))}
