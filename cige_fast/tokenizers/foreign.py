"""Tokenizers around other people's encoders and functions."""

import abc
import copy
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cige_fast.base import storage
from cige_fast.base.checks import Array, as_device, as_floats
from cige_fast.base.choices import Backend, Precision
from cige_fast.base.numerics import fixed_numerics
from cige_fast.base.scalars import as_integer, check_choice
from cige_fast.data.images import Pixels, Range, Size, as_range
from cige_fast.models.probe import check_repeatable
from cige_fast.ops.backend import Prepared
from cige_fast.ops.codebook import Codebook
from cige_fast.ops.tokens import ID_LIMIT, as_tokens, check_ids
from cige_fast.tokenizers.protocol import MAX_SIDE, Quantizer, Tokenizer

# A latent's code is the nearest one, the one at the least angle, or that of the largest product.
Metric = Literal["l2", "cosine", "dot"]
M = TypeVar("M", bound=nn.Module)
_PIXELS = 2**20  # at once: these encoders' activations are far larger than the images


@torch.inference_mode(False)  # autograd refuses tensors that were made in inference mode
def frozen_copy(module: M, without: tuple[object, ...] = ()) -> M:
    """A float32 copy on the CPU, in evaluation mode, with None for the parts in `without`."""
    copied = copy.deepcopy(module, {id(part): None for part in without})
    return copied.cpu().float().eval().requires_grad_(False)


class FrozenModule(Prepared):
    """A float32 copy of a module, which training or casting the original cannot change."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = frozen_copy(module)

    def __call__(self, images: Tensor) -> Tensor:
        """The module's output, computed on the images' device."""
        if images.is_cpu:
            return self.module(images)
        return self.layout(images.device, lambda: self._copy_to(images.device))(images)

    def tensors(self) -> dict[str, Tensor]:
        """The module's parameters and buffers, by name."""
        return {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}

    @torch.inference_mode(False)
    def _copy_to(self, device: torch.device) -> nn.Module:
        return copy.deepcopy(self.module).to(device)


class ForeignTokenizer(Tokenizer):
    """What the two kinds share: scaling the pixels, and running at a stated precision."""

    stride = 1

    def __init__(
        self, function: Callable[[Tensor], Array], input_range: Range, size: int | Size
    ) -> None:
        self.function = function
        self.input_range = as_range(input_range)
        self.size = self.as_size(size)
        self._grids: dict[Size, Size] = {}

    @abc.abstractmethod
    def ids(self, unit: Tensor, precision: Precision, backend: Backend) -> Tensor:
        """int64 [B, H', W'] for [B, 3, H, W] images in [0, 1]."""

    def run(self, unit: Tensor, precision: Precision = "fp32") -> Array:
        """The function's output for [B, 3, H, W] images in [0, 1]."""
        low, high = self.input_range
        with fixed_numerics(unit.device, precision), torch.set_grad_enabled(unit.requires_grad):
            return self.function((unit * (high - low) + low).contiguous())

    def encode(self, pixels: Pixels, precision: Precision, backend: Backend) -> Tensor:
        """int64 ids [B, H, W], with -1 in the grid of an image that has bad values."""
        at_once = max(1, _PIXELS // pixels.values[0, 0].numel())
        parts = []
        for unit in pixels.unit(backend).split(at_once):
            ids = self.ids(unit.nan_to_num(), precision, backend).to(unit.device)
            if len(ids) != len(unit):
                raise ValueError(f"the tokenizer gave {len(ids)} grids for {len(unit)} images")
            is_bad = unit.sum((1, 2, 3)).isnan()
            parts.append(ids.masked_fill(is_bad[:, None, None], -1))
        return torch.cat(parts)

    def grid(self, size: Size) -> Size:
        """The token grid of an image of that size, found by encoding one."""
        if size not in self._grids:
            grey = torch.full((1, 3, *size), 0.5, dtype=torch.float32)
            _, height, width = self.ids(grey, "fp32", "auto").shape
            self._grids[size] = height, width
        return self._grids[size]


class EncoderTokenizer(ForeignTokenizer, Quantizer):
    """An encoder module, whose latents are looked up in a codebook. A random one is refused.

    Args:
        encoder: takes [B, 3, H, W] images, and gives [B, D, H', W'] latents.
        codebook: the [K, D] codes, or the `nn.Embedding` that holds them.
        input_range: the range of the pixels that the encoder expects.
        metric: how a latent's code is chosen: "l2", "cosine" or "dot".
        size: what images are resized to, unless the caller picks another.
    """

    probe_side = MAX_SIDE  # the encoder is tried on a picture of `size`, cut to this

    @torch.inference_mode(False)
    def __init__(
        self,
        encoder: nn.Module,
        codebook: Array | nn.Embedding,
        *,
        input_range: Range,
        metric: Metric = "l2",
        size: int | Size = 256,
    ) -> None:
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, not {type(encoder).__name__}")
        check_choice(metric, "metric", get_args(Metric))
        given = codebook.weight if isinstance(codebook, nn.Embedding) else codebook
        vectors = as_floats(given, "codebook").cpu().double()
        if vectors.dim() != 2 or not vectors.numel():
            raise ValueError(f"codebook must have shape [K, D], not {list(vectors.shape)}")
        frozen = FrozenModule(encoder)
        super().__init__(frozen, input_range, size)
        self.metric = metric
        self._dim = vectors.shape[1]
        if metric == "dot":
            self.codebook = Codebook(_of_equal_length(vectors), "l2")
        else:
            self.codebook = Codebook(vectors, metric)
        self.codebook_size = self.codebook.size
        self.hash = storage.digest(
            {**frozen.tensors(), ":codebook": vectors},
            {"metric": metric, "input_range": self.input_range},
        )
        probe = min(self.size[0], self.probe_side), min(self.size[1], self.probe_side)
        latents = check_repeatable(self._latents, probe, "the tokenizer's encoder")
        self._grids[probe] = latents.shape[1], latents.shape[2]

    def ids(self, unit: Tensor, precision: Precision, backend: Backend) -> Tensor:
        """int64 [B, H', W'] for [B, 3, H, W] images in [0, 1]."""
        return self.codebook.lookup(self._latents(unit, precision), backend, check=False)

    def traced_latents(
        self, unit: Tensor, precision: Precision, backend: Backend = "auto"
    ) -> Tensor:
        """float32 [B, H', W', D] for [B, 3, H, W] images in [0, 1], which autograd can follow."""
        return self._latents(unit, precision).float()

    def _latents(self, unit: Tensor, precision: Precision = "fp32") -> Tensor:
        """[B, H', W', D], in the space of `codebook`."""
        output = self.run(unit, precision)
        shape = list(as_floats(output, "the encoder's output").shape)
        if len(shape) != 4 or shape[1] != self._dim:
            raise ValueError(
                f"the encoder's output must have shape [B, {self._dim}, H, W] to fit the "
                f"codebook, not {shape}"
            )
        latents = torch.as_tensor(output).permute(0, 2, 3, 1)
        return F.pad(latents, (0, 1)) if self.metric == "dot" else latents


def _of_equal_length(codes: Tensor) -> Tensor:
    """[K, D] codes with one more coordinate, which makes them all as long as the longest.

    The nearest of those to a latent that has 0 there is the code of the largest dot product.
    """
    squares = codes.square().sum(1, keepdim=True)
    return torch.cat([codes, (squares.max() - squares).sqrt()], 1)


class FunctionTokenizer(ForeignTokenizer):
    """A function or module that gives token ids itself. A random one is refused.

    Args:
        function: takes [B, 3, H, W] images, and gives integer ids [B, H', W'].
        input_range: the range of the pixels that the function expects.
        size: what images are resized to, unless the caller picks another.
        codebook_size: one more than the largest possible id.
        name: what the tokenizer's hash is made from; by default, its ids for a fixed picture.
        device: where a plain function gets its images. A module follows the images.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        function: Callable[[Tensor], Array],
        *,
        input_range: Range = (0, 1),
        size: int | Size = 256,
        codebook_size: int = ID_LIMIT,
        name: str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.device: torch.device | None = None
        if isinstance(function, nn.Module):
            function = FrozenModule(function)
        else:
            self.device = as_device(device)
        super().__init__(function, input_range, size)
        self.codebook_size = as_integer(codebook_size, "codebook_size", 1, ID_LIMIT)
        ids = check_repeatable(self.ids, self.size, "the tokenizer").cpu()
        self._grids[self.size] = ids.shape[1], ids.shape[2]
        tensors = {"ids": ids} if name is None else {}
        self.hash = storage.digest(tensors, {"name": name, "input_range": self.input_range})

    def ids(self, unit: Tensor, precision: Precision = "fp32", backend: Backend = "auto") -> Tensor:
        """int64 [B, H', W'] for [B, 3, H, W] images in [0, 1]."""
        output = self.run(unit.to(self.device or unit.device), precision)
        ids = as_tokens(output, "the tokenizer's output", 1)
        check_ids(ids, "the tokenizer's output", self.codebook_size)
        return ids
