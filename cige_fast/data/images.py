"""Images in any accepted form, as pixels of one size."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.base.checks import FLOATS, Array, as_tensor
from cige_fast.data.batches import in_runs, prefetched
from cige_fast.data.files import Readable, read_any
from cige_fast.ops.backend import can_wait, to_device
from cige_fast.ops.patches import OVERSHOOT, patches
from cige_fast.ops.pixel_bytes import pixel_bytes
from cige_fast.ops.resize import resize

ImageLike = Array | Readable  # one image
ImagesLike = Array | Sequence[ImageLike]  # an NCHW or NHWC batch, or a sequence of single images
Size = tuple[int, int]
Range = tuple[float, float]
# How many pixels are worked on at once: a cache's worth on a CPU, enough to fill a GPU.
_CPU_PIXELS = 2**19
_GPU_PIXELS = 2**24
_WIDE_SPAN = 64  # in a range this wide, values from -1 to 1 are all but one shade


def as_range(value_range: Any) -> Range:
    """A `value_range` argument as two floats."""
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

    @property
    def size(self) -> Size:
        """The height and width of each image."""
        return self.values.shape[2], self.values.shape[3]

    def patches(self, patch: int, backend: str) -> Tensor:
        """float32 [B, H / patch, W / patch, patch² * 3] in [0, 1], with NaN for a bad value."""
        return patches(self.values, patch, self.low, self.span, backend)

    def unit(self, backend: str) -> Tensor:
        """float32 [B, 3, H, W] in [0, 1]; NaN where a value is too far out of range."""
        return self.patches(1, backend).permute(0, 3, 1, 2)

    def bytes(self, backend: str) -> tuple[Tensor, Tensor]:
        """uint8 [B, H, W, 3], and bool [B], which marks the images that have bad values."""
        return pixel_bytes(self.values, self.low, self.span, backend)

    def resized(self, size: Size, backend: str) -> "Pixels":
        """The same images at that height and width."""
        if self.size == size:
            return self
        return Pixels(resize(self.values, *size, self.low, self.span, backend).permute(0, 3, 1, 2))

    def to(self, device: torch.device) -> "Pixels":
        """The same images on that device."""
        return Pixels(to_device(self.values, device), self.low, self.span)

    @classmethod
    def joined(cls, parts: Sequence["Pixels"], backend: str) -> "Pixels":
        """One batch from several whose images are of one size."""
        if len({(part.values.dtype, part.low, part.span) for part in parts}) > 1:
            parts = [cls(part.unit(backend)) for part in parts]
        return cls(concatenated([part.values for part in parts]), parts[0].low, parts[0].span)


def concatenated(parts: list[Tensor]) -> Tensor:
    """Tensors that need no gradient, joined along their first dimension."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].is_cpu and parts[0].dtype != torch.bfloat16 and not torch.compiler.is_compiling():
        # NumPy, as PyTorch's threads would go on spinning against ours.
        return torch.from_numpy(np.concatenate([part.numpy() for part in parts]))
    return torch.cat(parts)


def chunk_length(size: Size, device: torch.device) -> int:
    """How many images of that size are best encoded at once."""
    budget = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    if device.type == "cpu" and not torch.compiler.is_compiling():
        budget *= max(1, torch.get_num_threads() // 2)
    return max(1, budget // (size[0] * size[1]))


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
    first = shape[1] in (1, 3)
    last = shape[3] in (1, 3)
    if first == last:
        problem = "is ambiguous: it could be NCHW or NHWC" if first else "needs 1 or 3 channels"
        raise ValueError(f"{name}, of shape {shape}, {problem}")
    if shape[1] * shape[2] * shape[3] == 0:
        raise ValueError(f"{name}, of shape {shape}, has images with no pixels")
    return (tensor if first else tensor.permute(0, 3, 1, 2)).expand(-1, 3, -1, -1)


class Images:
    """A batch as the caller gave it: one tensor or array, or a sequence of images or files.

    Nothing is read or converted until it is needed. `name` is what errors call the batch.
    """

    def __init__(self, given: ImagesLike, name: str, value_range: Range) -> None:
        self.name = name
        self._range = value_range
        self._items: Tensor | Sequence[Any]
        self.size: Size | None = None  # of every image, if the batch is one tensor or array
        self.device = torch.device("cpu")
        if isinstance(given, Tensor | np.ndarray):
            self._items = channels_first(as_tensor(given, name), name)
            self.count = self._items.shape[0]
            self.size = self._items.shape[2], self._items.shape[3]
            self.device = self._items.device
        elif isinstance(given, Sequence) and not isinstance(given, str | bytes):
            self._items = given
            self.count = len(given)
            if isinstance(given, list | tuple):
                devices = [item.device for item in given if isinstance(item, Tensor)]
                self.device = devices[0] if devices else self.device
        else:
            raise TypeError(
                f"{name} must be a tensor, an array, or a list of PIL images or paths, "
                f"not {type(given).__name__}"
            )

    def chunks(self, size: Size, device: torch.device, backend: str) -> Iterator[Pixels]:
        """The images in order, a bounded number at a time, resized and on `device`."""
        if not isinstance(self._items, Tensor):
            yield from _joined_one_by_one([self], size, device, backend)
            return
        count = chunk_length(size, device)
        if device.type != "cpu" or self._items.dtype not in (torch.uint8, torch.float32):
            # These are copied before they are resized.
            own_size = self._items.shape[2], self._items.shape[3]
            count = min(count, 4 * chunk_length(own_size, device))
        for start in range(0, self.count, count):
            yield self._pixels(self._items[start : start + count]).to(device).resized(size, backend)

    def unresized(self, device: torch.device) -> Iterator[Pixels]:
        """The images in order, a bounded number at a time, as they are."""
        if self.size is not None:
            return self.chunks(self.size, device, "auto")
        return _one_by_one([self], None, device, "auto")

    def image(self, number: int) -> Pixels:
        """One image, as a batch of one. A file is decoded now."""
        if isinstance(self._items, Tensor):
            return self._pixels(self._items[number : number + 1])
        item = self._items[number]
        name = f"{self.name}[{number}]"
        if not isinstance(item, Tensor | np.ndarray):
            return self._pixels(as_tensor(read_any(item, name), name).permute(2, 0, 1)[None])
        tensor = as_tensor(item, name)
        if tensor.dim() not in (2, 3):
            raise ValueError(f"{name} must be one image, not of shape {list(tensor.shape)}")
        batch = tensor[None] if tensor.dim() == 3 else tensor[None, None]
        return self._pixels(channels_first(batch, name))

    @property
    def needs_decoding(self) -> bool:
        """Whether any image may be a file or a PIL image, and not yet a tensor or array."""
        if isinstance(self._items, list | tuple):
            return not all(isinstance(item, Tensor | np.ndarray) for item in self._items)
        return not isinstance(self._items, Tensor)

    def check_scale(self) -> None:
        """Refuses floats of about 0 to 1 under a range such as 0 to 255, where all are black."""
        low, high = self._range
        if high - low < _WIDE_SPAN:
            return
        fractions = False
        for _, pixels in self._floating():
            if not can_wait(pixels.values) or not pixels.values.abs().max() <= 1 + 2 * OVERSHOOT:
                return
            fractions = fractions or bool(pixels.values.frac().any())
        if fractions:
            raise ValueError(
                f"the values of {self.name} all lie between about -1 and 1, so under "
                f"value_range=({low:g}, {high:g}) they would be blank images; "
                "pass the range that the images are in"
            )

    def explain(self) -> None:
        """Raises the error for the first image whose values made its score NaN, if there is one."""
        low, high = self._range
        for number, pixels in self._floating():
            if not pixels.unit("reference").isnan().any():
                continue
            values = pixels.values
            if not values.isfinite().all():
                raise ValueError(f"{self.name}[{number}] holds NaN or infinity")
            raise ValueError(
                f"{self.name}[{number}] has values from {float(values.min()):.4g} to "
                f"{float(values.max()):.4g}, more than {OVERSHOOT:.0%} outside "
                f"value_range=({low:g}, {high:g}); pass the range that the images are in"
            )

    def _floating(self) -> Iterator[tuple[int, Pixels]]:
        """Each image that is given as floating-point values, with its number."""
        for number in range(self.count):
            if isinstance(self._items[number], Tensor | np.ndarray):
                pixels = self.image(number)
                if pixels.values.is_floating_point():
                    yield number, pixels

    def _pixels(self, values: Tensor) -> Pixels:
        low, high = (0.0, 255.0) if values.dtype == torch.uint8 else self._range
        return Pixels(values, low, high - low)


def chunks_of(
    batches: Sequence[Images], size: Size, device: torch.device, backend: str
) -> Iterator[Pixels]:
    """The images of several batches in turn, in chunks that may span two of them."""
    if all(batch.size is None for batch in batches):
        # Even a single pair of files is then decoded side by side.
        return _joined_one_by_one(batches, size, device, backend)
    chunks = (chunk for batch in batches for chunk in batch.chunks(size, device, backend))
    if 0 < sum(batch.count for batch in batches) <= chunk_length(size, device) // 4:
        # Copying so few images costs less than calling each of an encoder's layers again.
        return iter([Pixels.joined(list(chunks), backend)])
    return chunks


def _joined_one_by_one(
    batches: Sequence[Images], size: Size, device: torch.device, backend: str
) -> Iterator[Pixels]:
    images = _one_by_one(batches, size, device, backend)
    count = chunk_length(size, device)
    for _ in range(0, sum(batch.count for batch in batches), count):
        yield Pixels.joined(list(itertools.islice(images, count)), backend)


def _one_by_one(
    batches: Sequence[Images], size: Size | None, device: torch.device, backend: str
) -> Iterator[Pixels]:
    """Each image on `device`, at `size` if that is given. Files are decoded ahead, on threads."""

    def read(place: tuple[Images, int]) -> Pixels:
        batch, number = place
        pixels = batch.image(number)
        # Shrinking at once bounds the memory. Work for a GPU stays on the caller's stream.
        on_cpu = device.type == "cpu" and pixels.values.is_cpu and backend != "triton"
        return pixels.resized(size, backend) if size and on_cpu else pixels

    places = [(batch, number) for batch in batches for number in range(batch.count)]
    images: Iterable[Pixels]
    if len(places) > 1 and any(batch.needs_decoding for batch in batches):
        # Long runs keep the threads busy, but images that are not shrunk at once may be huge.
        for_each_thread = 8 if size and device.type == "cpu" else 2
        runs = in_runs(places, for_each_thread * max(2, torch.get_num_threads()))
        images = itertools.chain.from_iterable(prefetched(read, runs))
    else:
        images = (read(place) for place in places)
    for pixels in images:
        moved = pixels.to(device)
        yield moved.resized(size, backend) if size else moved
