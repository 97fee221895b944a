"""Images in any accepted form, as pixels of one size."""

import math
import numbers
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base.checks import FLOATS, Array, as_tensor
from cige_fast.base.storage import PathLike
from cige_fast.data.files import StoredImage, read_any
from cige_fast.ops.backend import to_device
from cige_fast.ops.patches import OVERSHOOT, patches

ImageLike = Array | Image.Image | StoredImage | PathLike  # one image
ImagesLike = Array | Sequence[ImageLike]  # an NCHW or NHWC batch, or a list of single images
Size = tuple[int, int]
Range = tuple[float, float]
# How many pixels are worked on at once: a cache's worth on a CPU, enough to fill a GPU.
_CPU_PIXELS, _GPU_PIXELS = 2**19, 2**24


def as_range(value_range: Any) -> Range:
    pair = tuple(value_range) if isinstance(value_range, Sequence) else ()
    if len(pair) != 2 or not all(isinstance(end, numbers.Real) for end in pair):
        raise TypeError(f"value_range must be a pair of numbers (low, high), not {value_range!r}")
    low, high = map(float, pair)
    if not (low < high and math.isfinite(high - low)):
        raise ValueError(f"value_range must be finite, with low < high, not {value_range!r}")
    return low, high


@dataclass(frozen=True)
class Pixels:
    """[B, 3, H, W] values of any strides, uint8 or float, which run from `low` to `low + span`."""

    values: Tensor
    low: float = 0.0
    span: float = 1.0

    def patches(self, patch: int, backend: str) -> Tensor:
        return patches(self.values, patch, self.low, self.span, backend)

    def unit(self, backend: str) -> Tensor:
        """float32 [B, 3, H, W] in [0, 1]; NaN where a value is too far out of range."""
        return self.patches(1, backend).permute(0, 3, 1, 2)

    def resized(self, size: Size, backend: str) -> "Pixels":
        if self.values.shape[2:] == size:
            return self
        return Pixels(resize(self.unit(backend), size))


def resize(unit: Tensor, size: Size) -> Tensor:
    """Of [B, 3, H, W] images in [0, 1]."""
    if unit.shape[2:] == size:
        return unit
    return F.interpolate(unit, size, mode="bicubic", antialias=True).clamp(0, 1)


def channels_first(tensor: Tensor, name: str) -> Tensor:
    """A 4-D batch of grey or RGB images as [B, 3, H, W]."""
    if tensor.dtype != torch.uint8 and tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must hold uint8 or floating-point pixels, not {tensor.dtype}")
    shape = list(tensor.shape)
    if len(shape) != 4:
        raise ValueError(
            f"{name} must be a batch of shape [B, 3, H, W] or [B, H, W, 3], not {shape}; "
            "for one image, add a batch dimension"
        )
    first, last = shape[1] in (1, 3), shape[3] in (1, 3)
    if first == last:
        problem = "is ambiguous: it could be NCHW or NHWC" if first else "needs 1 or 3 channels"
        raise ValueError(f"{name}, of shape {shape}, {problem}")
    if shape[1] * shape[2] * shape[3] == 0:
        raise ValueError(f"{name}, of shape {shape}, has images with no pixels")
    return (tensor if first else tensor.permute(0, 3, 1, 2)).expand(-1, 3, -1, -1)


class Images:
    """A batch as the caller gave it: one tensor or array, or a list of images or paths."""

    def __init__(self, given: ImagesLike, name: str, value_range: Range) -> None:
        self.name, self._range = name, value_range
        self._items: Tensor | list[Any]
        if isinstance(given, Tensor | np.ndarray):
            self._items = channels_first(as_tensor(given, name), name)
            self.count, self.device = self._items.shape[0], self._items.device
        elif isinstance(given, list | tuple):
            self._items, self.count = list(given), len(given)
            tensors = [item for item in given if isinstance(item, Tensor)]
            self.device = tensors[0].device if tensors else torch.device("cpu")
        else:
            raise TypeError(
                f"{name} must be a tensor, an array, or a list of PIL images or paths, "
                f"not {type(given).__name__}"
            )

    def chunks(self, size: Size, device: torch.device, backend: str) -> Iterator[Pixels]:
        """The images in order, a bounded number at a time, resized and on `device`."""
        budget = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
        if device.type == "cpu" and not torch.compiler.is_compiling():
            budget *= max(1, torch.get_num_threads() // 2)
        count = max(1, budget // (size[0] * size[1]))
        if isinstance(self._items, Tensor):
            count = max(1, min(count, 4 * budget // (self._items.shape[2] * self._items.shape[3])))
            for start in range(0, self.count, count):
                yield self._pixels(self._items[start : start + count], device).resized(
                    size, backend
                )
            return
        for start in range(0, self.count, count):
            places = range(start, min(start + count, self.count))
            parts = [self._pixels(self._item(i), device).resized(size, backend) for i in places]
            if len({(part.values.dtype, part.low, part.span) for part in parts}) > 1:
                parts = [Pixels(part.unit(backend)) for part in parts]
            values = torch.cat([part.values for part in parts])
            yield Pixels(values, parts[0].low, parts[0].span)

    def unresized(self, device: torch.device) -> Iterator[Pixels]:
        """The images in order, a bounded number at a time, as they are."""
        if isinstance(self._items, Tensor):
            yield from self.chunks((self._items.shape[2], self._items.shape[3]), device, "auto")
        else:
            yield from (self._pixels(self._item(number), device) for number in range(self.count))

    def explain(self) -> None:
        """Raises the error for the first image whose values made its score NaN, if there is one."""
        low, high = self._range
        for number in range(self.count):
            if isinstance(self._items, Tensor):
                values = self._items[number : number + 1]
            elif isinstance(self._items[number], Tensor | np.ndarray):
                values = self._item(number)
            else:
                continue
            if not self._pixels(values, values.device).unit("reference").isnan().any():
                continue
            if not values.isfinite().all():
                raise ValueError(f"{self.name}[{number}] holds NaN or infinity")
            raise ValueError(
                f"{self.name}[{number}] has values from {float(values.min()):.4g} to "
                f"{float(values.max()):.4g}, more than {OVERSHOOT:.0%} outside "
                f"value_range=({low:g}, {high:g}); pass the range that the images are in"
            )

    def _pixels(self, values: Tensor, device: torch.device) -> Pixels:
        low, high = (0.0, 255.0) if values.dtype == torch.uint8 else self._range
        return Pixels(to_device(values, device), low, high - low)

    def _item(self, number: int) -> Tensor:
        item, name = self._items[number], f"{self.name}[{number}]"
        if isinstance(item, Image.Image | StoredImage | str | os.PathLike):
            return as_tensor(read_any(item), name).permute(2, 0, 1)[None]
        tensor = as_tensor(item, name)
        if tensor.dim() not in (2, 3):
            raise ValueError(f"{name} must be one image, not of shape {list(tensor.shape)}")
        return channels_first(tensor[None] if tensor.dim() == 3 else tensor[None, None], name)
