"""JAX warns that Pallas-Triton is deprecated as it lowers a kernel. No user can help that."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

_FILTER = ("ignore", re.compile("The Pallas Triton backend is deprecated"), Warning, None, 0)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Adds one filter, and takes only that away again.

    `catch_warnings` would put back the whole list, and so undo what other threads did meanwhile.
    """
    filters: Any = warnings.filters
    filters.insert(0, _FILTER)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(_FILTER)
