"""Fetching a tokenizer from the Hugging Face hub, without the rest of its repository."""

from pathlib import Path

from cige_fast.base.extras import require
from cige_fast.tokenizers import backbone
from cige_fast.tokenizers.protocol import FILE, INDEX_FILE

PLACES = "vqvae/", "movq/", ""  # where a diffusers repository may keep its VQModel
# How the name of a VQModel's weights may end, in order of preference.
_ENDINGS = "safetensors", "bin", "fp16.safetensors", "fp16.bin"


def download(name: str) -> Path:
    """The folder in the hub's cache that holds the tokenizer's part of a repository."""
    client = require("huggingface_hub", "tokenizers")

    def fetch(*patterns: str) -> Path:
        try:
            return Path(client.snapshot_download(name, allow_patterns=list(patterns)))
        except OSError as error:
            raise ValueError(
                f"tokenizer {name!r} is not a folder, and cannot be downloaded: {error}"
            ) from error

    configs = [f"{place}config.json" for place in PLACES]
    folder = fetch(FILE, INDEX_FILE, f"{backbone.FAMILY}/*", *configs)
    places = [place for place in PLACES if (folder / place / "config.json").exists()]
    if places:
        for ending in _ENDINGS:
            weights = f"{places[0]}diffusion_pytorch_model.{ending}"
            if (fetch(weights) / weights).exists():
                break
    return folder
