"""Tokenizers: images to grids of token ids."""

import os
from pathlib import Path

from cige_fast.storage import PathLike
from cige_fast.tokenizers import vqvae
from cige_fast.tokenizers.protocol import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]

BUNDLED = Path(__file__).parent.parent / "bundled"
INDEX_FILE = "index.safetensors"


def load_tokenizer(name_or_path: Tokenizer | PathLike | None = None) -> Tokenizer:
    """The tokenizer in a folder; with no argument, or "bundled", the one in the package."""
    if isinstance(name_or_path, Tokenizer):
        return name_or_path
    if name_or_path is None or name_or_path == "bundled":
        name_or_path = BUNDLED
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(
            f"tokenizer must be a folder or a Tokenizer, not {type(name_or_path).__name__}"
        )
    folder = Path(name_or_path)
    if folder.name == vqvae.FILE:
        folder = folder.parent
    if not (folder / vqvae.FILE).is_file():
        raise ValueError(
            f"tokenizer {os.fspath(name_or_path)!r} is not a folder with a {vqvae.FILE}"
        )
    tokenizer = vqvae.VQVAE.load(folder)
    if (folder / INDEX_FILE).exists():
        tokenizer.index_path = (folder / INDEX_FILE).resolve()
    return tokenizer
