"""Tokenizers around other people's encoders and functions."""

import abc
import copy
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cige_fast.base import storage
from cige_fast.base.checks import Array, as_floats, as_integer
from cige_fast.base.numerics import Precision, fixed_numerics
from cige_fast.data.images import Pixels, Range, Size, as_range
from cige_fast.ops.backend import Backend, Prepared
from cige_fast.ops.codebook import Codebook
from cige_fast.ops.tokens import ID_LIMIT, as_tokens, check_ids
from cige_fast.tokenizers.protocol import Quantizer, Tokenizer

_PIXELS = 2**20  # at once: these encoders' activations are far larger than the images


class FrozenModule(Prepared):
    """A float32 copy of a module, which training or casting the original cannot change."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).to("cpu", torch.float32).eval().requires_grad_(False)

    def __call__(self, images: Tensor) -> Any:
        if images.is_cpu:
            return self.module(images)
        return self.layout(images.device, lambda: copy.deepcopy(self.module).to(images.device))(
            images
        )

    def tensors(self) -> dict[str, Tensor]:
        return {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}


class ForeignTokenizer(Tokenizer):
    stride = 1

    def __init__(
        self, function: Callable[[Tensor], Any], input_range: Range, size: int | Size
    ) -> None:
        self.function = FrozenModule(function) if isinstance(function, nn.Module) else function
        self.input_range, self.size = as_range(input_range), self.as_size(size)
        self._grids: dict[Size, Size] = {}

    @abc.abstractmethod
    def ids(self, output: Any, backend: Backend) -> Tensor:
        """The function's output as int64 [B, H, W]."""

    def run(self, unit: Tensor, precision: Precision = "fp32") -> Any:
        """The function's output for [B, 3, H, W] images in [0, 1]."""
        low, high = self.input_range
        with fixed_numerics(unit.device, precision), torch.set_grad_enabled(unit.requires_grad):
            return self.function((unit * (high - low) + low).contiguous())

    def encode(self, pixels: Pixels, precision: Precision, backend: Backend) -> Tensor:
        parts = []
        for unit in pixels.unit(backend).split(max(1, _PIXELS // pixels.values[0, 0].numel())):
            ids = self.ids(self.run(unit.nan_to_num(), precision), backend).to(unit.device)
            if len(ids) != len(unit):
                raise ValueError(f"the tokenizer gave {len(ids)} grids for {len(unit)} images")
            parts.append(ids.masked_fill(unit.sum((1, 2, 3)).isnan()[:, None, None], -1))
        return torch.cat(parts)

    def grid(self, size: Size) -> Size:
        if size not in self._grids:
            _, height, width = self.encode(
                Pixels(torch.full((1, 3, *size), 0.5)), "fp32", "auto"
            ).shape
            self._grids[size] = height, width
        return self._grids[size]


class EncoderTokenizer(ForeignTokenizer, Quantizer):
    """An encoder module, whose latents are looked up in a [K, D] codebook.

    The encoder takes [B, 3, H, W] images in `input_range`, and gives [B, D, H', W'] latents.
    """

    def __init__(
        self,
        encoder: nn.Module,
        codebook: Array,
        *,
        input_range: Range,
        metric: Literal["l2", "cosine"] = "l2",
        size: int | Size = 256,
    ) -> None:
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, not {type(encoder).__name__}")
        super().__init__(encoder, input_range, size)
        vectors = as_floats(
            codebook.weight if isinstance(codebook, nn.Embedding) else codebook, "codebook"
        ).cpu()
        self.codebook = Codebook(vectors, metric)
        self.codebook_size = self.codebook.size
        assert isinstance(self.function, FrozenModule)
        tensors = {**self.function.tensors(), ":codebook": vectors.double()}
        self.hash = storage.digest(tensors, {"metric": metric, "input_range": self.input_range})

    def ids(self, output: Any, backend: Backend) -> Tensor:
        latents = as_floats(output, "the encoder's output")
        if latents.dim() != 4 or latents.shape[1] != self.codebook.dim:
            raise ValueError(
                f"the encoder's output must have shape [B, {self.codebook.dim}, H, W] to fit the "
                f"codebook, not {list(latents.shape)}"
            )
        return self.codebook.lookup(latents.permute(0, 2, 3, 1), backend, check=False)

    def traced_latents(self, unit: Tensor, precision: Precision) -> Tensor:
        return self.run(unit, precision).permute(0, 2, 3, 1).float()


class FunctionTokenizer(ForeignTokenizer):
    """A function or module from [B, 3, H, W] images in `input_range` to ids [B, H', W'].

    Its hash is that of `name` if given, or else of the ids that it gives a fixed test picture.
    A plain function gets its images on `device`.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Any],
        *,
        input_range: Range = (0, 1),
        size: int | Size = 256,
        codebook_size: int = ID_LIMIT,
        name: str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(function, input_range, size)
        self.codebook_size = as_integer(codebook_size, "codebook_size", 1, ID_LIMIT)
        self.device = None if isinstance(function, nn.Module) else torch.device(device)
        ids = self.ids(self.run(_test_picture(self.size)), "auto").cpu()
        tensors = {"ids": ids} if name is None else {}
        self.hash = storage.digest(tensors, {"name": name, "input_range": self.input_range})

    def run(self, unit: Tensor, precision: Precision = "fp32") -> Any:
        return super().run(unit.to(self.device or unit.device), precision)

    def ids(self, output: Any, backend: Backend) -> Tensor:
        ids = as_tokens(output, "the tokenizer's output", 1)
        check_ids(ids, "the tokenizer's output", self.codebook_size)
        return ids


def _test_picture(size: Size) -> Tensor:
    """Colour ramps at many scales, from integers, so that it is the same on every machine."""
    y, x = torch.arange(size[0])[:, None], torch.arange(size[1])
    return (torch.stack([x * x // 7 + y, x * y // 11, y * y // 5 + 3 * x]) % 251).float()[
        None
    ] / 251
