"""`Reward`: images in, CIGE out."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cige_fast.images import Images, Size, as_range
from cige_fast.index import Index
from cige_fast.ops.backend import Backend, check_backend
from cige_fast.ops.checks import FLOATS, as_tensor, as_tokens, check_ids
from cige_fast.ops.conv import Precision, check_precision
from cige_fast.ops.score import TermFrequency, match_threshold, tf_form
from cige_fast.scoring import check_batch_sizes, has_nan, score_tokens
from cige_fast.storage import PathLike
from cige_fast.tokenizers import Tokenizer, load_tokenizer
from cige_fast.version import __version__


class Reward:
    """CIGE between generated and reference images, as a batched reward or metric.

    Args:
        tokenizer: a folder or a `Tokenizer`; the bundled one by default.
        index: a file or an `Index`; by default the one that came with the tokenizer.
        beta: two blocks match if more than this share of their tokens are equal.
        tf: the term frequency: "count", "log" or "binary".
        value_range: the range of floating-point images. uint8 ones always span 0 to 255.
        backend: "auto", "reference", "cpp" or "triton".
        size: what images are resized to, as one side or (height, width).
        precision: of the encoder. "bf16" is faster, and changes some tokens.
        device: where to work, such as "cuda" for lists of PIL images; by default, where the
            generated images are.
        check: if False, a sample with bad values scores NaN, and a call never waits for the GPU.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | PathLike | None = None,
        index: Index | PathLike | None = None,
        beta: float = 0.25,
        tf: TermFrequency = "count",
        value_range: tuple[float, float] = (0, 1),
        backend: Backend = "auto",
        *,
        size: int | Size | None = None,
        precision: Precision = "fp32",
        device: torch.device | str | None = None,
        check: bool = True,
    ) -> None:
        check_backend(backend)
        check_precision(precision)
        tf_form(tf)
        self.value_range = as_range(value_range)
        self.tokenizer = load_tokenizer(tokenizer)
        if index is None and (index := self.tokenizer.index_path) is None:
            raise ValueError(
                "this tokenizer has no index of its own; make one with `cige index build` and pass it as index"
            )
        if not isinstance(index, Index | str | os.PathLike):
            raise TypeError(f"index must be a path or an Index, not {type(index).__name__}")
        self.index = index if isinstance(index, Index) else Index.load(index)
        self.index.check_tokenizer(self.tokenizer)
        match_threshold(beta, self.index.n)
        self.size = self.tokenizer.as_size(size)
        self._grid = self.tokenizer.grid(self.size)
        if min(self._grid) < self.index.n:
            raise ValueError(f"size {size} gives a grid smaller than a block (n = {self.index.n})")
        self.beta, self.tf, self.backend = float(beta), tf, backend
        self.precision, self.check = precision, check
        self.device = None if device is None else torch.device(device)

    @property
    def signature(self) -> str:
        """Everything that a score depends on. Scores compare only under equal signatures."""
        unbound = "" if self.index.tokenizer_hash else "-unbound"
        return (
            f"cige_fast:{__version__}|tokenizer:{self.tokenizer.hash[:12]}"
            f"|index:{self.index.hash[:12]}{unbound}|n:{self.index.n}|beta:{self.beta}|tf:{self.tf}"
            f"|resize:{self.size[0]}x{self.size[1]}-bicubic|precision:{self.precision}"
        )

    def __repr__(self) -> str:
        return f"Reward({self.signature})"

    def tokenize(self, images: Any) -> Tensor:
        """int64 [B, H, W] on the images' device; accepted wherever a reference is."""
        return self.tokenizer(
            images, value_range=self.value_range, size=self.size,
            precision=self.precision, backend=self.backend, device=self.device,
        )  # fmt: skip

    def __call__(self, generated: Any, reference: Any) -> Tensor:
        """float32 [B] in [0, 1], on the device of `generated`.

        Images are NCHW or NHWC tensors or arrays, or lists of PIL images, paths or single
        tensors. `reference` may instead hold tokens. For m references a sample, give it a second
        dimension of size m, or lists of m images; the score is their mean.
        """
        ours = Images(generated, "generated", self.value_range)
        theirs, samples, each = self._references(reference)
        check_batch_sizes(ours.count, samples)
        settings = self.size, self.device or ours.device, self.precision, self.backend
        tokens = self.tokenizer.tokens(ours, *settings)
        others = theirs if isinstance(theirs, Tensor) else self.tokenizer.tokens(theirs, *settings)
        scores = score_tokens(
            tokens, others.reshape(samples, each, *self._grid), self.index,
            self.beta, self.tf, self.backend, check=False,
        )  # fmt: skip
        if self.check and has_nan(scores):
            ours.explain()
            if isinstance(theirs, Tensor):
                check_ids(theirs, "reference", self.index.id_limit)
            else:
                theirs.explain()
            raise ValueError("the tokenizer's encoder gave NaN or infinity")
        return scores.to(ours.device)

    def _references(self, given: Any) -> tuple[Images | Tensor, int, int]:
        """The references in one run, the number of samples, and how many each of them has."""
        if isinstance(given, list | tuple) and given:
            if all(isinstance(item, list | tuple) for item in given):
                if len({len(item) for item in given}) > 1 or not given[0]:
                    raise ValueError(
                        "reference must hold the same number of images, one or more, for each sample"
                    )
                flat = [image for item in given for image in item]
                return self._references(flat)[0], len(given), len(given[0])
            if all(isinstance(item, Tensor) and _holds_ids(item) for item in given):
                if len({item.shape for item in given}) > 1:
                    raise ValueError("reference must hold token grids of one shape")
                given = torch.stack(list(given))
        if isinstance(given, Tensor | np.ndarray):
            given = as_tensor(given, "reference")
            if _holds_ids(given):
                if given.shape[-2:] != self._grid:
                    raise ValueError(
                        f"reference is {given.dtype}, so it is read as tokens, but its shape "
                        f"{list(given.shape)} does not end in this reward's grid {list(self._grid)}; "
                        "images must be uint8 or floating-point"
                    )
                tokens = as_tokens(given, "reference", self.index.n, dims=(3, 4))
                return tokens, tokens.shape[0], tokens.shape[1] if tokens.dim() == 4 else 1
            if given.dim() == 5:
                return (
                    Images(given.flatten(0, 1), "reference", self.value_range),
                    given.shape[0],
                    given.shape[1],
                )
        images = Images(given, "reference", self.value_range)
        return images, images.count, 1


def _holds_ids(tensor: Tensor) -> bool:
    return tensor.dtype != torch.uint8 and tensor.dtype not in FLOATS
