"""What every tokenizer is: pixels to latents to ids, around shared input handling."""

import abc
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cige_fast.base.checks import as_integer
from cige_fast.base.numerics import Precision, check_precision
from cige_fast.data.images import Images, ImagesLike, Pixels, Size, as_range
from cige_fast.ops.backend import Backend, has_negative
from cige_fast.ops.codebook import Codebook

FILE, INDEX_FILE = "tokenizer.safetensors", "index.safetensors"  # in a tokenizer's folder
FORMAT_VERSION = 1
MAX_SIDE = 4096


class Tokenizer(abc.ABC):
    """Turns images into grids of token ids."""

    hash: str  # changes whenever the ids could; an index records it
    codebook_size: int
    size: Size  # what images are resized to, unless the caller picks another
    stride: int  # what a size must be a multiple of
    index_path: Path | None = None  # the index that came with it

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
        device: torch.device | None = None,
    ) -> Tensor:
        """Images, in any form that `Reward` takes, to int64 ids [B, H, W] on their device."""
        check_precision(precision)
        batch = Images(images, "images", as_range(value_range))
        tokens = self.tokens(batch, self.as_size(size), device or batch.device, precision, backend)
        if has_negative(tokens):
            batch.explain()
            raise ValueError("the tokenizer's encoder gave NaN or infinity")
        return tokens.to(batch.device)

    def tokens(
        self,
        images: Images,
        size: Size,
        device: torch.device,
        precision: Precision,
        backend: Backend,
    ) -> Tensor:
        """Like `encode`, for any number of images."""
        if not images.count:
            return torch.empty((0, *self.grid(size)), dtype=torch.int64, device=device)
        parts = [
            self.encode(part, precision, backend) for part in images.chunks(size, device, backend)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def encoding(self, size: Size, precision: Precision) -> str:
        """Tokens compare only if they were made under the same encoding."""
        return f"{self.hash}|{size[0]}x{size[1]}|{precision}"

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
    def traced_latents(self, unit: Tensor, precision: Precision) -> Tensor:
        """float32 [B, H', W', D] for [B, 3, H, W] images in [0, 1], which autograd can follow."""
