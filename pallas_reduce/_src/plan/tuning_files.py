"""The files that hold tuned plans. docs/tuning.md gives their format."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import os
import pathlib
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

from pallas_reduce._src.plan.problem import Problem

VERSION = 1
VARIABLE = "PALLAS_REDUCE_TUNING"
_LARGEST = 16 * 10**6
# Files that `tune` was given in this process, the latest first.
_given: list[pathlib.Path] = []

Settings = Mapping[str, Any]
# The settings of one back end, each with the values that it may have.
Options = Mapping[str, tuple[int | bool | str, ...]]
OptionsByBackend = Mapping[str, Options]


@dataclasses.dataclass(frozen=True)
class Key:
    """It leaves out the number of rows, so that a tuned plan keeps batch invariance."""

    device: str
    program: str
    dtype: str
    length: int
    layout: str


@dataclasses.dataclass(frozen=True)
class Entry:
    path: pathlib.Path
    settings: Settings


def key_of(problem: Problem, device: str) -> Key:
    """For a collapsed problem, with its graph as it was traced."""
    sizes = "x".join(str(problem.shape[d]) for d in problem.axes)
    layout = f"rows of {sizes}" if problem.has_contiguous_rows else f"runs of {sizes}"
    if problem.is_columnar:
        layout = f"columns in groups of {math.gcd(problem.shape[-1], 32)}"
    first = next((x for x in problem.operands if x.is_row), problem.results[0])
    return Key(device, problem.graph.fingerprint, first.dtype.name, problem.length, layout)


def default_path() -> pathlib.Path:
    """A home folder that cannot be found stays as it is written, starting with a tilde."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    path = os.environ.get(VARIABLE) or os.path.join(cache, "pallas_reduce", "tuning.json")
    return pathlib.Path(os.path.expanduser(path))


@functools.cache
def warn(path: pathlib.Path, cause: str, outcome: str = "default plans apply") -> None:
    message = f"pallas_reduce: {path}: {cause}. The file is left as it is, and {outcome}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class UnknownBackendError(ValueError):
    """A plan may be sound in a release that has its back end."""


def check_settings(settings: Settings, options: OptionsByBackend) -> None:
    backend = settings.get("backend") if isinstance(settings, Mapping) else None
    if not isinstance(backend, str) or backend not in options:
        kind = UnknownBackendError if isinstance(backend, str) else ValueError
        raise kind(f"a plan names the unknown back end {backend!r}")
    for name, value in settings.items():
        allowed = options[backend].get(name, ())
        if name != "backend" and not any(type(value) is type(v) and value == v for v in allowed):
            raise ValueError(f"a plan for {backend} has the invalid {name} {value!r}")


def _key_of_entry(entry: Any, options: OptionsByBackend) -> Key:
    kinds = {f.name: int if f.name == "length" else str for f in dataclasses.fields(Key)}
    for field, kind in (kinds | {"plan": dict}).items():
        if not isinstance(entry, dict) or type(entry.get(field)) is not kind:
            raise ValueError(f"an entry has no {kind.__name__} {field!r}")
    check_settings(entry["plan"], options)
    return Key(**{field: entry[field] for field in kinds})


def _has_unknown_home(path: pathlib.Path) -> bool:
    return str(path).startswith("~")


def _read(path: pathlib.Path) -> list[Any]:
    """The entries as they stand in the file. Raises ValueError with the cause."""
    if _has_unknown_home(path):
        raise ValueError("that home folder is not known")
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError("it is larger than 16 MB")
        # From bytes, `json` copes with a byte order mark, and with UTF-16.
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(f"it has version {version}, and this release reads up to {VERSION}")
    if version != VERSION or not isinstance(content.get("entries"), list):
        raise ValueError("it has no version, or no list of entries")
    return content["entries"]


def _usable_entries(path: pathlib.Path, options: OptionsByBackend) -> dict[Key, Any]:
    usable = {}
    for entry in _read(path):
        try:
            usable[_key_of_entry(entry, options)] = entry
        except ValueError as error:
            warn(path, str(error), "that entry is skipped")
    return usable


def _other_entries(path: pathlib.Path, key: Key, options: OptionsByBackend) -> list[Any]:
    """What stays when the plan for `key` is saved. Raises ValueError if an entry is damaged."""
    others = []
    for entry in _read(path):
        with contextlib.suppress(UnknownBackendError):
            if _key_of_entry(entry, options) == key:
                continue
        others.append(entry)
    return others


_loaded: dict[pathlib.Path, tuple[Any, dict[Key, Any]]] = {}


def _entries(path: pathlib.Path, options: OptionsByBackend) -> dict[Key, Any]:
    try:
        status = path.stat()
    except OSError:
        if _has_unknown_home(path) and os.environ.get(VARIABLE):
            warn(path, "that home folder is not known")
        return {}
    stamp = status.st_mtime_ns, status.st_size, status.st_ino
    if path not in _loaded or _loaded[path][0] != stamp:
        try:
            _loaded[path] = stamp, _usable_entries(path, options)
        except ValueError as error:
            _loaded[path] = stamp, {}
            warn(path, str(error))
    return _loaded[path][1]


def _paths() -> list[pathlib.Path]:
    return [*_given, default_path()]


def all_plans(device: str, options: OptionsByBackend) -> list[tuple[Key, Settings]]:
    """Those for one device, in the order in which they are looked up."""
    entries = (item for path in _paths() for item in _entries(path, options).items())
    return [(key, entry["plan"]) for key, entry in entries if key.device == device]


def look_up(key: Key, options: OptionsByBackend) -> Entry | None:
    for path in _paths():
        if entry := _entries(path, options).get(key):
            return Entry(path, entry["plan"])
    return None


def save(
    path: pathlib.Path, key: Key, name: str, settings: Settings, options: OptionsByBackend
) -> bool:
    """Adds one entry, keeping those that other processes have written. Returns whether it did."""
    from filelock import FileLock

    real = path if _has_unknown_home(path) else pathlib.Path(os.path.realpath(path))
    try:
        _read(real)  # Before any folder or lock is made for it.
        real.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{real}.lock"):
            new = {"name": name, **dataclasses.asdict(key), "plan": dict(settings)}
            entries = [*_other_entries(real, key, options), new]
            text = json.dumps({"version": VERSION, "entries": entries}, indent=1)
            if len(text) >= _LARGEST:
                raise ValueError("it would grow larger than 16 MB")
            with tempfile.TemporaryDirectory(dir=real.parent) as folder:
                draft = pathlib.Path(folder, real.name)
                with draft.open("w", encoding="utf-8") as file:
                    print(text, file=file, flush=True)
                    os.fsync(file.fileno())
                draft.replace(real)
    except (OSError, ValueError) as error:
        warn(path, f"the plan for {name} was not saved, because {error}")
        return False
    if path != default_path():
        _given[:] = dict.fromkeys([path, *_given])
    return True
