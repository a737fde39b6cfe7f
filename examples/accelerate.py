"""Wraps two unmodified models in `pr.accelerate`, checks their results, and measures both forms."""

from __future__ import annotations

import argparse
import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_reduce as pr
from benchmarks.programs import Bytes, fastest
from examples import bert, hub, llama, smollm
from tools.ptx import offline

_TEXT = "The capital of France is Paris, and the river that runs through it is the Seine. "
# The sequences and the tokens in each: for timing on this device, and for counting on an H100.
_TIMED = (2, 128)
_COUNTED = (16, 512)


@dataclasses.dataclass(frozen=True)
class Model:
    """Both functions take the parameters and a batch of tokens."""

    logits: Callable[[Any, Array], Array]
    loss: Callable[[Any, Array], Array]
    parameters: Any


def load_bert(folder: pathlib.Path) -> Model:
    model, parameters = bert.load(folder)
    # The task is to give back each token, in the reverse order.
    return Model(model.apply, lambda p, tokens: model.loss(p, tokens, tokens[:, ::-1]), parameters)


def load_llama(folder: pathlib.Path) -> Model:
    model, parameters = llama.load(folder)
    model = dataclasses.replace(model, ops=llama.PLAIN)

    def logits(parameters: Any, tokens: Array) -> Array:
        return jax.vmap(lambda t: model.logits(parameters, model.hidden(parameters, t)[0]))(tokens)

    def loss(parameters: Any, tokens: Array) -> Array:
        shifted = jnp.pad(tokens, ((0, 0), (0, 1)))
        return jax.vmap(model.loss, (None, 0))(parameters, shifted).mean()

    return Model(logits, loss, parameters)


def _cast(parameters: Any, dtype: str) -> Any:
    return jax.tree.map(lambda w: w.astype(dtype), parameters)


def _check(name: str, ours: Any, plain: Any) -> None:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True)
    errors, sizes = zip(*((np.abs(a - b).max(), np.abs(b).max()) for a, b in pairs), strict=True)
    worst = np.max(errors) / np.max(sizes)
    print(f"  {name} differ by {worst:.1e} of the largest value")
    if not worst <= 1e-4:
        raise SystemExit(f"The accelerated {name} are wrong.")


def _report(name: str, plain: float, ours: float, digits: int = 0) -> None:
    print(f"  {name}: {plain:,.{digits}f} -> {ours:,.{digits}f} ({ours / plain:.2f})", flush=True)


def run_here(model: Model, tokens: Array) -> Array:
    """Checks and times in float32. Returns the accelerated logits."""
    args = _cast(model.parameters, "float32"), tokens
    with jax.default_matmul_precision("highest"):
        logits = [jax.jit(f)(*args) for f in (model.logits, pr.accelerate(model.logits))]
        losses = model.loss, pr.accelerate(model.loss)
        steps = [jax.jit(jax.grad(loss)).lower(*args).compile() for loss in losses]
    _check("logits", logits[1], logits[0])
    _check("gradients", steps[1](*args), steps[0](*args))
    _report("training step, seconds", *fastest(steps, args, seconds=0), digits=2)
    memory = (step.memory_analysis().temp_size_in_bytes / 1e6 for step in steps)
    _report("its temporaries, MB", *memory)
    return logits[1]


def count_for_an_h100(model: Model, shape: tuple[int, int]) -> tuple[Bytes, Bytes]:
    """A bfloat16 training step, as written and accelerated. It needs no GPU."""
    args = _cast(model.parameters, "bfloat16"), jax.ShapeDtypeStruct(shape, "int32")
    losses = model.loss, pr.accelerate(model.loss)
    steps = [offline.compile_for(jax.grad(loss), *args) for loss in losses]
    plain, ours = map(Bytes.of, steps)
    _report("H100, MB moved outside matrix products", plain.outside / 1e6, ours.outside / 1e6)
    _report("H100, MB moved in all", plain.total / 1e6, ours.total / 1e6)
    memory = (step.memory_analysis().temp_size_in_bytes / 1e6 for step in steps)
    _report("H100, MB of temporaries", *memory)
    return plain, ours


def _show(name: str, load: Callable[[pathlib.Path], Model], hidden: int | None = None) -> None:
    """`hidden` is the position to mask. Without one, the model predicts each next token."""
    folder = hub.folder_of(name)
    model = load(folder)
    tokenizer = hub.tokenizer_in(folder)
    tokens = jnp.array(tokenizer.encode(_TEXT * 32).ids[: np.prod(_TIMED)]).reshape(_TIMED)
    if hidden is not None:
        tokens = tokens.at[0, hidden].set(tokenizer.token_to_id("[MASK]"))
    print(f"{name}, as written -> accelerated (ratio)")
    best = run_here(model, tokens)[0].argmax(-1)
    length, position = (5, 4) if hidden is None else (hidden, hidden)
    start, answer = (
        tokenizer.decode(x.tolist()) for x in (tokens[0, :length], best[position, None])
    )
    print(f"  {start!r} is followed by {answer!r}")
    if reason := offline.missing():
        print(f"  Nothing is counted for an H100: {reason}")
    else:
        count_for_an_h100(model, _COUNTED)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.accelerate", description=__doc__)
    where = "a name on Hugging Face, or a folder"
    parser.add_argument("--bert", default="google-bert/bert-base-uncased", help=where)
    parser.add_argument("--llama", default=smollm.MODEL, help=where)
    args = parser.parse_args()
    _show(args.bert, load_bert, hidden=6)
    _show(args.llama, load_llama)


if __name__ == "__main__":
    main()
