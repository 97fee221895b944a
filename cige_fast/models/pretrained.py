"""Loading other people's models."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from cige_fast.base import storage
from cige_fast.base.extras import require

M = TypeVar("M", bound=nn.Module)


def load(
    kind: str, source: storage.PathLike, extra: str, unused: tuple[str, ...] = (), **options: Any
) -> Any:
    """A transformers model in float32. Only weights whose names start as in `unused` may be new."""
    transformers = require("transformers", extra)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of unused weights alarms for nothing
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **options
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise ValueError(
            f"{source} is not a trained {type(model).__name__}: it lacks {len(missing)} of the "
            f"weights, such as {missing[0]}"
        )
    return model


def for_inference(model: M, device: torch.device) -> M:
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.eval().requires_grad_(False)


def normalisation(source: storage.PathLike, extra: str) -> tuple[list[float], list[float]]:
    """The mean and deviation by which a model wants pixels in [0, 1] scaled."""
    processors = require("transformers.image_processing_base", extra).ImageProcessingMixin
    processor = processors.get_image_processor_dict(source)[0]
    return processor["image_mean"], processor["image_std"]


def any_size(model: nn.Module) -> dict[str, bool]:
    """The options with which a vision model takes sizes that it was not trained on."""
    name = "interpolate_pos_encoding"
    return {name: True} if name in inspect.signature(model.forward).parameters else {}


def as_pil(images: Sequence[np.ndarray]) -> list[Image.Image]:
    """For transformers' processors, which guess an array's layout from its shape."""
    return [Image.fromarray(image) for image in images]


def tokenized(model: Any, tokenizer: Any, texts: Sequence[str]) -> Any:
    """For a model of images and texts. All but CLIP are trained on texts padded to full length."""
    return tokenizer(
        list(texts),
        padding=True if model.config.model_type == "clip" else "max_length",
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )


def identity(source: str) -> str:
    """A hub name, or a folder's name with a digest of its weights."""
    folder = Path(source)
    if not folder.is_dir():
        return source
    files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin"))
    digest = storage.digest({}, {"files": [storage.file_digest(file) for file in files]})
    return f"{folder.resolve().name} ({digest[:12]})"


def download(url: str, digest_start: str) -> Path:
    """Into PyTorch's cache of checkpoints, where other tools look too."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), digest_start)
    return path
