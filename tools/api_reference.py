"""Writes docs/api.md from the docstrings: `python -m tools.api_reference`."""

import inspect
import pathlib
import re

import pallas_reduce as pr


def _signature(fn):
    signature = inspect.signature(fn)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return inspect.Signature(bare)


def _entry(name):
    prose, marker, example = inspect.getdoc(getattr(pr, name)).partition(">>>")
    prose = re.sub(r"^  (\w+):", r"- `\1`:", prose.replace("Args:\n", ""), flags=re.M)
    title = f"## {name}\n\n`pr.{name}{_signature(getattr(pr, name))}`"
    return f"{title}\n\n{prose}```python\n{marker}{example}\n```\n"


def text():
    head = "# API reference\n\n`make docs` builds this page from the docstrings.\n"
    return "\n".join([head, *map(_entry, sorted(pr.__all__))])


if __name__ == "__main__":
    (pathlib.Path(__file__).parent.parent / "docs/api.md").write_text(text())
