"""Telling a cast that a user wrote from one inside a function of JAX or of this package."""

from __future__ import annotations

import itertools

from pallas_reduce._src.compat import _NOT_THE_USERS, Equation

_CASTS = {"_astype", "array", "asarray", "astype", "convert_element_type", "__call__"}
# These only pass a call on, as from a tracer's method to the function of that name.
_WRAPPERS = {"meth", "reraise_with_filtered_traceback"}


def is_users_cast(eqn: Equation) -> bool:
    """Whether the user's own line asked for this cast. `jnp.mean` ends in one too, for example."""
    traceback = eqn.source_info.traceback
    if eqn.primitive.name != "convert_element_type" or not traceback:
        return False
    inside = itertools.takewhile(lambda f: f.file_name.startswith(_NOT_THE_USERS), traceback.frames)
    names = [frame.function_name.rpartition(".")[2] for frame in inside]
    return next((name for name in reversed(names) if name not in _WRAPPERS), None) in _CASTS
