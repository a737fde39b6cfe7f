"""Planting what a new release of JAX may do to a private name."""

import contextlib
import pkgutil

from pallas_reduce._src.compat import probes

GONE = "gone"


def takes_other_arguments(*, a_new_argument):
    raise AssertionError("nobody passes that argument")


@contextlib.contextmanager
def planted(name, fault):
    """Inside, the dotted name is `GONE` or has another value, and the probes run anew."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)
    if fault is GONE:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, fault)
    probes._fault_of.cache_clear()
    try:
        yield
    finally:
        setattr(owner, attribute, original)
        probes._fault_of.cache_clear()
