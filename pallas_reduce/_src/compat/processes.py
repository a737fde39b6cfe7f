"""The private JAX names with which the processes of one job compare notes."""

from __future__ import annotations

import importlib

import jax


def posted_by_all(topic: str, value: str) -> dict[int, str]:
    """Posts this process's value, and returns those that are there so far, by process.

    It never waits, so of two processes only the later is sure to see the other. Without
    `jax.distributed`, or if JAX has moved its store, the answer is empty.
    """
    folder = f"pallas_reduce/{topic}/"
    try:
        store = importlib.import_module("jax._src.distributed").global_state.client
        store.key_value_set(f"{folder}{jax.process_index()}", value, allow_overwrite=True)
        return {int(key.rpartition("/")[2]): text for key, text in store.key_value_dir_get(folder)}
    except (ImportError, AttributeError, TypeError, jax.errors.JaxRuntimeError):
        return {}
