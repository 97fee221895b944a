"""Loading other people's models, and feeding them."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from cige_fast.base import storage
from cige_fast.base.extras import require

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

M = TypeVar("M", bound=nn.Module)
_HALF = "fp16"  # the variant of a repository's weights that is stored in half precision


def load(
    kind: str,
    source: storage.PathLike,
    extra: str,
    unused: tuple[str, ...] = (),
    *,
    library: Literal["transformers", "diffusers"] = "transformers",
    **options: Any,
) -> Any:
    """A trained model in float32. A checkpoint that lacks some of its weights is an error.

    An optional pooler that the checkpoint lacks is removed from the model. Neither library runs
    code from a checkpoint, and PyTorch's global generator is left as it was.

    Args:
        kind: the name of the model's class in `library`, such as "AutoModel".
        source: a folder, or a name on the Hugging Face hub.
        extra: the extra of this package that installs the library.
        unused: how the names of the weights start that the caller does without.
        library: where the class is from.
        options: for the class's `from_pretrained`.
    """
    module = require(library, extra)
    if library == "diffusers":
        # Its way to save memory needs accelerate, and cannot report missing weights.
        options |= {"torch_dtype": torch.float32, "low_cpu_mem_usage": False}
    else:
        options |= {"dtype": torch.float32}
    verbosity = module.logging.get_verbosity()
    # Both log what they handle themselves, such as unused weights, or what they also raise.
    module.logging.set_verbosity(module.logging.CRITICAL)
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            model, report = _read(getattr(module, kind), source, options)
    finally:
        module.logging.set_verbosity(verbosity)

    missing = sorted(report["missing_keys"])
    has_optional_pooler = "add_pooling_layer" in inspect.signature(type(model)).parameters
    if has_optional_pooler and any(name.startswith("pooler.") for name in missing):
        model.pooler = None
        unused = (*unused, "pooler.")
    missing = [name for name in missing if not name.startswith(unused)]
    if missing:
        raise ValueError(
            f"{source} is not a trained {type(model).__name__}: it lacks {len(missing)} of the "
            f"weights, such as {missing[0]}"
        )
    return model


def _read(model_class: Any, source: storage.PathLike, options: dict[str, Any]) -> Any:
    """The model and its loading report, from half-precision weights if there are no others."""

    def read(variant: str | None) -> Any:
        return model_class.from_pretrained(
            source, variant=variant, output_loading_info=True, **options
        )

    if Path(source).is_dir():
        files = _weight_files(Path(source, options.get("subfolder", "")))
        only_half = bool(files) and all(f".{_HALF}" in file.name for file in files)
        return read(_HALF if only_half else None)
    # A repository's files cannot be listed offline, when its weights may still be in the cache.
    try:
        return read(None)
    except OSError as error:
        try:
            return read(_HALF)
        except OSError:
            raise error from None


def _weight_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*") if file.suffix in (".safetensors", ".bin"))


def for_inference(model: M, device: torch.device) -> M:
    """The same model, frozen and on `device`, in the layout in which convolutions are fastest."""
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.eval().requires_grad_(False)


def normalisation(source: storage.PathLike, extra: str) -> tuple[list[float], list[float]]:
    """The mean and deviation by which a model wants pixels in [0, 1] scaled."""
    processors = require("transformers.image_processing_base", extra).ImageProcessingMixin
    processor = processors.get_image_processor_dict(source)[0]
    if "image_mean" not in processor or "image_std" not in processor:
        raise ValueError(f"the image processor of {source} gives no image_mean and image_std")
    return processor["image_mean"], processor["image_std"]


def any_size(model: nn.Module) -> dict[str, bool]:
    """The options with which a vision model takes sizes that it was not trained on."""
    name = "interpolate_pos_encoding"
    return {name: True} if name in inspect.signature(model.forward).parameters else {}


def as_pil(images: Sequence[np.ndarray]) -> list[Image.Image]:
    """[H, W, 3] arrays as PIL images, since transformers' processors guess an array's layout."""
    return [Image.fromarray(image) for image in images]


def tokenized(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str]
) -> "BatchEncoding":
    """Texts as the inputs of a model of images and texts."""
    # All but CLIP are trained on texts padded to full length.
    padding = True if model.config.model_type == "clip" else "max_length"
    return tokenizer(
        list(texts),
        padding=padding,
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )


def identity(source: str) -> str:
    """How a result names a model: its hub name, or its folder's with a digest of the weights."""
    folder = Path(source)
    if not folder.is_dir():
        return source
    digests = [storage.file_digest(file) for file in _weight_files(folder)]
    digest = storage.digest({}, {"files": digests})
    return f"{folder.resolve().name} ({digest[:12]})"


def download(url: str, digest_start: str) -> Path:
    """The file at `url`, kept in PyTorch's cache of checkpoints, where other tools look too.

    A download whose SHA-256 does not start with `digest_start` is an error.
    """
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), digest_start)
    return path
