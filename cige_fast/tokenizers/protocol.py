"""What every tokenizer is: pixels to latents to ids, around shared input handling."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from cige_fast.base.checks import as_device
from cige_fast.base.choices import Backend, Precision
from cige_fast.base.numerics import check_precision
from cige_fast.base.results import for_keeping
from cige_fast.base.scalars import as_integer
from cige_fast.data.images import (
    Images,
    ImagesLike,
    Pixels,
    Size,
    as_range,
    chunks_of,
    concatenated,
)
from cige_fast.ops.backend import has_negative
from cige_fast.ops.codebook import Codebook

# The files in a tokenizer's folder.
FILE = "tokenizer.safetensors"
INDEX_FILE = "index.safetensors"
FORMAT_VERSION = 1
MAX_SIDE = 4096


class Tokenizer(abc.ABC):
    """Turns images into grids of token ids."""

    hash: str  # changes whenever the ids could; an index records it
    codebook_size: int
    size: Size  # what images are resized to, unless the caller picks another
    stride: int  # what a size must be a multiple of
    index_path: Path | None = None  # the index that came with it
    runs_on_our_ops = False  # whether its encoder is made of this package's ops alone

    @abc.abstractmethod
    def encode(self, pixels: Pixels, precision: Precision, backend: Backend) -> Tensor:
        """int64 ids [B, H, W], with -1 in the grid of an image that has bad values."""

    @abc.abstractmethod
    def grid(self, size: Size) -> Size:
        """The token grid of an image of that size."""

    def __call__(
        self,
        images: ImagesLike,
        *,
        value_range: tuple[float, float] = (0, 1),
        size: int | Size | None = None,
        precision: Precision = "fp32",
        backend: Backend = "auto",
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Images, in any form that `Reward` takes, to int64 ids [B, H, W] on their device."""
        check_precision(precision)
        batch = Images(images, "images", as_range(value_range))
        where = batch.device if device is None else as_device(device)
        return self.checked_tokens(batch, self.as_size(size), where, precision, backend)

    def checked_tokens(
        self,
        images: Images,
        size: Size,
        device: torch.device,
        precision: Precision,
        backend: Backend,
    ) -> Tensor:
        """Like `tokens`, but bad values are an error, and the ids go to the images' device."""
        images.check_scale()
        tokens = self.tokens([images], size, device, precision, backend)
        if has_negative(tokens):
            images.explain()
            raise ValueError("the tokenizer's encoder gave NaN or infinity")
        return for_keeping(tokens.to(images.device))

    def tokens(
        self,
        batches: Sequence[Images],
        size: Size,
        device: torch.device,
        precision: Precision,
        backend: Backend,
    ) -> Tensor:
        """Like `encode`, for the images of any number of batches in turn, on `device`."""
        # Other people's encoders may round differently in another batch, so theirs stay apart.
        groups = [batches] if self.runs_on_our_ops else [[batch] for batch in batches]
        chunks = (chunk for group in groups for chunk in chunks_of(group, size, device, backend))
        parts = [self.encode(chunk, precision, backend) for chunk in chunks]
        if not parts:
            return torch.empty((0, *self.grid(size)), dtype=torch.int64, device=device)
        return concatenated(parts)

    def encoding(self, size: Size | Literal["native"], precision: Precision) -> str:
        """Names how tokens were made. They compare only under the same encoding."""
        sides = size if size == "native" else f"{size[0]}x{size[1]}"
        return f"{self.hash}|{sides}|{precision}"

    def as_size(self, size: Any) -> Size:
        """A `size` argument as (height, width)."""
        if size is None:
            return self.size
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be one number or (height, width), not {size!r}")
        height, width = (as_integer(side, "size", self.stride, MAX_SIDE) for side in sides)
        if height % self.stride or width % self.stride:
            raise ValueError(f"size must be a multiple of {self.stride}, not {size!r}")
        return height, width


class Quantizer(Tokenizer):
    """A tokenizer whose ids are the nearest codes to an encoder's latents."""

    codebook: Codebook

    @abc.abstractmethod
    def traced_latents(
        self, unit: Tensor, precision: Precision, backend: Backend = "auto"
    ) -> Tensor:
        """float32 [B, H', W', D] for [B, 3, H, W] images in [0, 1], which autograd can follow."""
