"""`Reward`: images in, CIGE out."""

import os
import re
from collections.abc import Sequence
from typing import Literal, NoReturn

import torch
from torch import Tensor

from cige_fast.base.checks import as_device, as_tensor
from cige_fast.base.choices import Backend, Precision, TermFrequency
from cige_fast.base.numerics import check_precision
from cige_fast.base.results import for_keeping
from cige_fast.base.storage import PathLike
from cige_fast.data.images import Images, ImagesLike, Size, as_range
from cige_fast.diagnosis.first_use import check_first_use
from cige_fast.index import Index
from cige_fast.ops.backend import check_backend, to_device
from cige_fast.ops.tokens import TokensLike, check_ids
from cige_fast.references import (
    References,
    ReferencesLike,
    as_references,
    by_tile,
    check_not_pixels,
    exact_mean,
)
from cige_fast.scoring import agreement, check_batch_sizes, has_nan, score_settings, score_tokens
from cige_fast.tokenizers import TokenizerLike, load_tokenizer
from cige_fast.tokenizers.loading import shipped_name
from cige_fast.tokenizers.protocol import Quantizer
from cige_fast.tokenizers.tiles import Tiled, Tiling, tiled_tokens
from cige_fast.version import __version__

_MATRIX_TOKENS = 2**22  # of the pairs that `matrix` scores at once


class Reward:
    """CIGE between generated and reference images, as a batched reward or metric.

    Args:
        tokenizer: whatever `load_tokenizer` takes. By default it is the shipped tokenizer that
            `index` was made with, or else "perceptual".
        index: a file or an `Index`; by default the one that came with the tokenizer.
        beta: two blocks match if more than this share of their tokens are equal.
        tf: the term frequency: "log", "count" or "binary".
        value_range: the range of floating-point images. uint8 ones always span 0 to 255.
        backend: "auto", "reference", "cpp" or "triton".
        size: what images are resized to, as one side or (height, width). With "native" they are
            not resized, and a pair's score is the mean over aligned tiles.
        precision: of a floating-point encoder. "bf16" is faster, and changes some tokens.
        device: where to work, such as "cuda" for lists of PIL images; by default, where the
            generated images are.
        check: if False, a sample with bad values scores NaN, and only the first call waits
            for the GPU.
    """

    def __init__(
        self,
        tokenizer: TokenizerLike | None = None,
        index: Index | PathLike | None = None,
        beta: float = 0.25,
        tf: TermFrequency = "log",
        value_range: tuple[float, float] = (0, 1),
        backend: Backend = "auto",
        *,
        size: int | Size | Literal["native"] | None = None,
        precision: Precision = "fp32",
        device: torch.device | str | None = None,
        check: bool = True,
    ) -> None:
        check_backend(backend)
        check_precision(precision)
        self.value_range = as_range(value_range)
        given_index = None if index is None else _as_index(index)
        if tokenizer is None and given_index is not None:
            tokenizer = given_index.shipped_tokenizer
        self.tokenizer = load_tokenizer(tokenizer)
        self.index = self._own_index() if given_index is None else given_index
        self.index.check_tokenizer(self.tokenizer)
        score_settings(self.index, beta, tf)
        self.beta = float(beta)
        self.tf = tf
        self.backend = backend
        self.precision = precision
        self.check = check
        self.device = None if device is None else as_device(device)
        self.size: Size | Literal["native"] = "native"
        self.grid: Size | None = None  # of an image's tokens, unless the size is native
        if not (isinstance(size, str) and size == "native"):
            self.size = self.tokenizer.as_size(size)
            self.grid = self.tokenizer.grid(self.size)
            if min(self.grid) < self.index.n:
                raise ValueError(
                    f"size {size} gives a grid smaller than a block (n = {self.index.n})"
                )
        self.encoding = self.tokenizer.encoding(self.size, precision)

    @property
    def signature(self) -> str:
        """The settings of the metric. Scores compare only under equal signatures.

        `value_range` is not among them, as it only says how the same pictures are stored.
        """
        unbound = "" if self.index.tokenizer_hash else "-unbound"
        resize = "none" if self.size == "native" else f"{self.size[0]}x{self.size[1]}-bicubic"
        return (
            f"cige_fast:{__version__}|tokenizer:{self.tokenizer.hash[:12]}"
            f"|index:{self.index.hash[:12]}{unbound}|n:{self.index.n}|beta:{self.beta}|tf:{self.tf}"
            f"|resize:{resize}|precision:{self.precision}"
        )

    def __repr__(self) -> str:
        return f"Reward({self.signature})"

    def tokenize(self, images: ImagesLike) -> Tensor:
        """int64 [B, H, W] on the images' device; accepted wherever a reference is."""
        if self.size == "native":
            raise ValueError("size='native' scores images and not tokens; choose a size for tokens")
        batch = Images(images, "images", self.value_range)
        device = self.working_device(batch.device)
        return self.tokenizer.checked_tokens(batch, self.size, device, self.precision, self.backend)

    def __call__(self, generated: ImagesLike, reference: ReferencesLike) -> Tensor:
        """float32 [B] in [0, 1], on the device of `generated`.

        Images are NCHW or NHWC tensors or arrays, or lists of PIL images, paths or single
        tensors. `reference` may instead hold tokens, or be `bank[keys]`. For several references a
        sample, give it a second dimension or a list for each sample; the score is their mean.
        """
        ours, theirs = self.parse(generated, reference)
        check_batch_sizes(ours.count, theirs.samples)
        device = self.working_device(ours.device)
        if self.size == "native":
            scores = self.score_tiled(
                self.tiled(ours, device), self.tiled_references(theirs, device)
            )
        else:
            scores = theirs.average(self._score, *self._tokens(ours, theirs, self.size, device))
        return self._finished(scores, ours, theirs)

    def score_tokens(
        self, generated: TokensLike, reference: TokensLike, *, check: bool | None = None
    ) -> Tensor:
        """float32 [B] for [B, H, W] tokens against [B, H', W'] or [B, m, H', W'] ones.

        It is `cige_fast.score_tokens` under this reward's settings, back end and device, and
        the scores are on the device of `generated`. `check` overrides the reward's own.
        """
        tokens = as_tensor(generated, "generated")
        moved = to_device(tokens, self.working_device(tokens.device))
        scores = self._score(moved, reference, self.check if check is None else check)
        return for_keeping(scores.to(tokens.device))

    def matrix(self, generated: ImagesLike, reference: ReferencesLike) -> Tensor:
        """float32 [B, R]: every generated image against each of R samples' references."""
        ours, theirs = self.parse(generated, reference)
        device = self.working_device(ours.device)
        scores = torch.empty((ours.count, theirs.samples), dtype=torch.float32, device=device)
        if self.size == "native":
            references = self.tiled_references(theirs, device)
            for row, image in enumerate(self.tiled(ours, device)):
                scores[row] = self.score_tiled([image] * theirs.samples, references)
            return self._finished(scores, ours, theirs)
        tokens, others = self._tokens(ours, theirs, self.size, device)
        rows = max(1, _MATRIX_TOKENS // max(1, others.numel()))
        for start in range(0, ours.count if theirs.samples else 0, rows):
            some = tokens[start : start + rows]
            repeated = some.repeat_interleave(theirs.samples, 0)
            part = theirs.repeated(len(some)).average(
                self._score, repeated, others.repeat(len(some), 1, 1)
            )
            scores[start : start + rows] = part.view(len(some), -1)
        return self._finished(scores, ours, theirs)

    def agreement(self, generated: ImagesLike, reference: ReferencesLike) -> tuple[Tensor, Tensor]:
        """Where each pair agrees: a float32 [B, H, W] map in [0, 1] over each side's tokens."""
        ours, theirs = self.parse(generated, reference)
        check_batch_sizes(ours.count, theirs.samples)
        if theirs.each != 1:
            raise ValueError("reference must hold one image for each sample to give a map")
        device = self.working_device(ours.device)
        if self.size != "native":
            maps = self._maps(*self._tokens(ours, theirs, self.size, device), ours, theirs)
            return maps[0], maps[1]
        images = self.tiled(ours, device)
        if len({image.tiling for image in images}) != 1:
            raise ValueError("at size='native' a batch of maps needs images, all of one size")
        tiling = images[0].tiling
        others = by_tile(tiling, self.tiled_references(theirs, device), range(ours.count))
        tokens = torch.cat([image.tokens for image in images])
        maps = self._maps(tokens, self.reference_tokens(others, device), ours, theirs)
        by_image = maps.unflatten(1, (ours.count, -1)).flatten(0, 1)
        pasted = torch.stack([tiling.pasted(tiles) for tiles in by_image])
        return pasted[: ours.count], pasted[ours.count :]

    def parse(self, generated: ImagesLike, reference: ReferencesLike) -> tuple[Images, References]:
        """The arguments of a call, checked against this reward but not yet read or encoded."""
        ours = Images(generated, "generated", self.value_range)
        theirs = as_references(reference, self.grid, self.value_range)
        if theirs.encoding not in (None, self.encoding):
            self._refuse_bank(str(theirs.encoding))
        if isinstance(theirs.items, Tensor) and theirs.items.shape[1:] != self.grid:
            raise ValueError(f"the bank's grids are not of this reward's shape, {self.grid}")
        if self.check:
            ours.check_scale()
            if isinstance(theirs.items, Images):
                theirs.items.check_scale()
            has_codebook = isinstance(self.tokenizer, Quantizer)
            check_not_pixels(theirs, ours, self.tokenizer.codebook_size if has_codebook else None)
        return ours, theirs

    def working_device(self, given: torch.device) -> torch.device:
        """Where inputs on that device are scored. A GPU is tested the first time it is named."""
        device = self.device or given
        if device.type == given.type and device.index is None:
            device = given
        if device.type != "cpu":
            settings = score_settings(self.index, self.beta, self.tf)
            check_first_use(self.tokenizer, self.index, settings, device, self.backend)
        return device

    def reference_tokens(self, theirs: References, device: torch.device) -> Tensor:
        """The tokens of all parsed references on `device`, encoded if they are images."""
        if isinstance(theirs.items, Tensor):
            return to_device(theirs.items, device)
        size = self.tokenizer.as_size(self.size)
        return self.tokenizer.tokens([theirs.items], size, device, self.precision, self.backend)

    def tiled(self, images: Images, device: torch.device) -> list[Tiled]:
        """For the native size: the tokens of each image's tiles, on `device`."""
        n = self.index.n
        return tiled_tokens(images, self.tokenizer, n, device, self.precision, self.backend)

    def tiled_references(self, theirs: References, device: torch.device) -> list[Sequence[Tiled]]:
        """For the native size: each sample's references, as the tokens of their tiles."""
        if isinstance(theirs.items, Tensor):
            raise ValueError("size='native' needs images as references, and not tokens or a bank")
        return theirs.by_sample(self.tiled(theirs.items, device))

    def score_tiled(self, ours: Sequence[Tiled], theirs: Sequence[Sequence[Tiled]]) -> Tensor:
        """For the native size: each sample's mean over its tiles, given its references' tiles."""
        numbers_by_tiling: dict[Tiling, list[int]] = {}
        for number, image in enumerate(ours):
            numbers_by_tiling.setdefault(image.tiling, []).append(number)
        means: dict[int, Tensor] = {}
        for tiling, numbers in numbers_by_tiling.items():
            tokens = torch.cat([ours[number].tokens for number in numbers])
            references = by_tile(tiling, [theirs[number] for number in numbers], numbers)
            others = self.reference_tokens(references, tokens.device)
            scores = references.average(self._score, tokens, others).view(len(numbers), -1)
            means.update(zip(numbers, exact_mean(scores), strict=True))
        if not means:
            return torch.empty(0, dtype=torch.float32)
        return torch.stack([means[number] for number in range(len(ours))])

    def explain_nan(self, ours: Images, theirs: References) -> NoReturn:
        """Raises the error for whatever made a score NaN."""
        ours.explain()
        if isinstance(theirs.items, Tensor):
            check_ids(theirs.items, "reference", self.index.id_limit)
        else:
            theirs.items.explain()
        raise ValueError("the tokenizer gave NaN, infinity or an id beyond the index's codebook")

    def _own_index(self) -> Index:
        if self.tokenizer.index_path is None:
            raise ValueError(
                "this tokenizer has no index of its own; make one with `cige index build` "
                "and pass it as index"
            )
        return Index.load(self.tokenizer.index_path)

    def _refuse_bank(self, encoding: str) -> NoReturn:
        way_out = "build it again with this reward"
        if parts := re.fullmatch(r"(\w+)\|(\d+)x(\d+)\|(\w+)", encoding):
            tokenizer_hash, height, width, precision = parts.groups()
            name = shipped_name(tokenizer_hash)
            tokenizer = f'"{name}"' if name else f"<the tokenizer {tokenizer_hash[:12]}>"
            options = f'size=({height}, {width}), precision="{precision}"'
            way_out = f"use Reward({tokenizer}, {options}), or {way_out}"
        raise ValueError(f"the bank was made with another tokenizer, size or precision; {way_out}")

    def _tokens(
        self, ours: Images, theirs: References, size: Size, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        if isinstance(theirs.items, Tensor):
            tokens = self.tokenizer.tokens([ours], size, device, self.precision, self.backend)
            return tokens, to_device(theirs.items, tokens.device)
        both = [ours, theirs.items]
        tokens = self.tokenizer.tokens(both, size, device, self.precision, self.backend)
        return tokens[: ours.count], tokens[ours.count :]

    def _score(self, tokens: Tensor, others: TokensLike, check: bool = False) -> Tensor:
        return score_tokens(
            tokens, others, self.index, self.beta, self.tf, self.backend, check=check
        )

    def _maps(self, tokens: Tensor, others: Tensor, ours: Images, theirs: References) -> Tensor:
        """[2, B, H, W]: the agreement over the generated tokens, and over the references'."""
        if has_nan(self._score(tokens, others)):
            self.explain_nan(ours, theirs)
        maps = tokens.new_empty((2, *tokens.shape), dtype=torch.float32, device=ours.device)
        for sample, pair in enumerate(zip(tokens, others, strict=True)):
            maps[:, sample] = torch.stack(agreement(*pair, self.index, self.beta))
        return maps

    def _finished(self, scores: Tensor, ours: Images, theirs: References) -> Tensor:
        if self.check and has_nan(scores):
            self.explain_nan(ours, theirs)
        return for_keeping(scores.to(ours.device))


def _as_index(index: Index | PathLike) -> Index:
    if not isinstance(index, Index | str | os.PathLike):
        raise TypeError(f"index must be a path or an Index, not {type(index).__name__}")
    return index if isinstance(index, Index) else Index.load(index)
