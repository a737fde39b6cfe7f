"""A model's files, from Hugging Face or from a folder."""

from __future__ import annotations

import pathlib

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

_FILES = "config.json", "tokenizer.json", "model.safetensors"


def folder_of(name: str) -> pathlib.Path:
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    paths = [hf_hub_download(name, file) for file in _FILES]
    return pathlib.Path(paths[0]).parent


def tokenizer_in(folder: pathlib.Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0 on, it has to be compiled.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
