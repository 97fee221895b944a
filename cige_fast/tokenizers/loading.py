"""From a hub name, a folder or an object to a tokenizer."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cige_fast.base import storage
from cige_fast.tokenizers import backbone, hub, perceptual
from cige_fast.tokenizers.foreign import FunctionTokenizer
from cige_fast.tokenizers.protocol import FILE, FORMAT_VERSION, INDEX_FILE, Tokenizer
from cige_fast.tokenizers.vqgan import from_vqgan, is_vqgan, load_vqgan
from cige_fast.tokenizers.vqvae import VQVAE

TokenizerLike = Tokenizer | storage.PathLike | Callable[..., Any]
BUNDLED = Path(__file__).parent.parent / "bundled"
SHIPPED = "perceptual", "vqvae"  # the first is the default


def shipped_name(tokenizer_hash: str) -> str | None:
    """The name of the shipped tokenizer that has this hash, or a hash that starts so."""
    names = (name for name in SHIPPED if _shipped_hash(name).startswith(tokenizer_hash))
    return next(names, None) if tokenizer_hash else None


@functools.cache
def _shipped_hash(name: str) -> str:
    return storage.load(BUNDLED / name / FILE, "tokenizer", FORMAT_VERSION).digest


def load_shipped(name: str) -> VQVAE | perceptual.PerceptualTokenizer:
    """The tokenizer in the package that has one of the names in `SHIPPED`."""
    kind = VQVAE if name == "vqvae" else perceptual.PerceptualTokenizer
    tokenizer = kind(storage.load(BUNDLED / name / FILE, "tokenizer", FORMAT_VERSION).tensors)
    tokenizer.index_path = (BUNDLED / name / INDEX_FILE).resolve()
    return tokenizer


def load_tokenizer(name_or_path: TokenizerLike | None = None) -> Tokenizer:
    """The tokenizer in a folder or a Hugging Face repository, or one around a model or function.

    "perceptual" and "vqvae" are shipped in the package. With no argument, or "bundled", it is
    "perceptual".
    """
    source = name_or_path
    if source is None or source == "bundled":
        return load_shipped(SHIPPED[0])
    if isinstance(source, str) and source in SHIPPED:
        if Path(source, FILE).exists() or Path(source, "config.json").exists():
            raise ValueError(
                f"tokenizer {source!r} is the name of a shipped one and of a folder here; "
                f"pass './{source}' for the folder, or rename it"
            )
        return load_shipped(source)
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if (
            isinstance(source, str)
            and not path.exists()
            and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        ):
            path = hub.download(source)
        return _from_folder(path.parent if path.name == FILE else path)
    if is_vqgan(source):
        return from_vqgan(source)
    if callable(source):
        return FunctionTokenizer(source)
    raise TypeError(
        f"tokenizer must be a name, a folder, a model or a function, not {type(source).__name__}"
    )


def _from_folder(folder: Path) -> Tokenizer:
    tokenizer: Tokenizer
    if (folder / FILE).is_file():
        tensors, settings, digest = storage.load(folder / FILE, "tokenizer", FORMAT_VERSION)
        if settings.get("family") == backbone.FAMILY:
            tokenizer = backbone.load_semantic_tokenizer(folder, tensors, settings, digest)
        elif settings.get("family") == perceptual.FAMILY:
            tokenizer = perceptual.PerceptualTokenizer(tensors)
        else:
            tokenizer = VQVAE(tensors)
    elif places := [
        folder / place for place in hub.PLACES if (folder / place / "config.json").is_file()
    ]:
        tokenizer = load_vqgan(places[0])
    else:
        raise ValueError(
            f"tokenizer {str(folder)!r} is not one of {SHIPPED}, nor a folder with a {FILE} "
            "or a diffusers VQModel"
        )
    if (folder / INDEX_FILE).exists():
        tokenizer.index_path = (folder / INDEX_FILE).resolve()
    return tokenizer
