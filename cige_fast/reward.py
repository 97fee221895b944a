"""`Reward`: images in, CIGE out."""

import os
from typing import NoReturn

import torch
from torch import Tensor

from cige_fast.base.checks import as_tensor
from cige_fast.base.numerics import Precision, check_precision
from cige_fast.base.storage import PathLike
from cige_fast.data.images import Images, ImagesLike, Size, as_range
from cige_fast.index import Index
from cige_fast.ops.backend import Backend, check_backend, to_device
from cige_fast.ops.score import TermFrequency, match_threshold, tf_form
from cige_fast.ops.tokens import TokensLike, check_ids
from cige_fast.references import References, ReferencesLike, as_references
from cige_fast.scoring import agreement, check_batch_sizes, has_nan, score_tokens
from cige_fast.tokenizers import TokenizerLike, load_tokenizer
from cige_fast.version import __version__

_MATRIX_TOKENS = 2**22  # of the pairs that `matrix` scores at once


class Reward:
    """CIGE between generated and reference images, as a batched reward or metric.

    Args:
        tokenizer: whatever `load_tokenizer` takes; the bundled one by default.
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
        tokenizer: TokenizerLike | None = None,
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
                "this tokenizer has no index of its own; make one with `cige index build` "
                "and pass it as index"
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
        self.encoding = self.tokenizer.encoding(self.size, precision)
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

    def tokenize(self, images: ImagesLike) -> Tensor:
        """int64 [B, H, W] on the images' device; accepted wherever a reference is."""
        return self.tokenizer(
            images, value_range=self.value_range, size=self.size,
            precision=self.precision, backend=self.backend, device=self.device,
        )  # fmt: skip

    def __call__(self, generated: ImagesLike, reference: ReferencesLike) -> Tensor:
        """float32 [B] in [0, 1], on the device of `generated`.

        Images are NCHW or NHWC tensors or arrays, or lists of PIL images, paths or single
        tensors. `reference` may instead hold tokens, or be `bank[keys]`. For several references a
        sample, give it a second dimension or a list for each sample; the score is their mean.
        """
        ours, theirs = self.parse(generated, reference)
        check_batch_sizes(ours.count, theirs.samples)
        scores = theirs.average(self._score, *self._tokens(ours, theirs))
        if self.check and has_nan(scores):
            self.explain_nan(ours, theirs)
        return scores.to(ours.device)

    def score_tokens(
        self, generated: TokensLike, reference: TokensLike, *, check: bool | None = None
    ) -> Tensor:
        """float32 [B] for [B, H, W] tokens against [B, H', W'] or [B, m, H', W'] ones.

        It is `cige_fast.score_tokens` under this reward's settings, back end and device, and
        the scores are on the device of `generated`. `check` overrides the reward's own.
        """
        tokens = as_tensor(generated, "generated")
        scores = score_tokens(
            to_device(tokens, self.device or tokens.device),
            reference,
            self.index,
            self.beta,
            self.tf,
            self.backend,
            check=self.check if check is None else check,
        )
        return scores.to(tokens.device)

    def matrix(self, generated: ImagesLike, reference: ReferencesLike) -> Tensor:
        """float32 [B, R]: every generated image against each of R samples' references."""
        ours, theirs = self.parse(generated, reference)
        tokens, others = self._tokens(ours, theirs)
        scores = tokens.new_empty((ours.count, theirs.samples), dtype=torch.float32)
        rows = max(1, _MATRIX_TOKENS // max(1, others.numel()))
        for start in range(0, ours.count if theirs.samples else 0, rows):
            some = tokens[start : start + rows]
            repeated = some.repeat_interleave(theirs.samples, 0)
            part = theirs.repeated(len(some)).average(
                self._score, repeated, others.repeat(len(some), 1, 1)
            )
            scores[start : start + rows] = part.view(len(some), -1)
        if self.check and has_nan(scores):
            self.explain_nan(ours, theirs)
        return scores.to(ours.device)

    def agreement(self, generated: ImagesLike, reference: ReferencesLike) -> tuple[Tensor, Tensor]:
        """Where each pair agrees: a float32 [B, H, W] map in [0, 1] over each side's tokens."""
        ours, theirs = self.parse(generated, reference)
        check_batch_sizes(ours.count, theirs.samples)
        if theirs.each != 1:
            raise ValueError("reference must hold one image for each sample to give a map")
        tokens, others = self._tokens(ours, theirs)
        if has_nan(self._score(tokens, others)):
            self.explain_nan(ours, theirs)
        maps = tokens.new_empty((2, *tokens.shape), dtype=torch.float32, device=ours.device)
        for sample, pair in enumerate(zip(tokens, others, strict=True)):
            maps[:, sample] = torch.stack(agreement(*pair, self.index, self.beta))
        return maps[0], maps[1]

    def parse(self, generated: ImagesLike, reference: ReferencesLike) -> tuple[Images, References]:
        """The arguments of a call, checked against this reward but not yet read or encoded."""
        ours, theirs = (
            Images(generated, "generated", self.value_range),
            as_references(reference, self._grid, self.value_range),
        )
        if theirs.encoding not in (None, self.encoding):
            raise ValueError(
                f"the bank was made with another tokenizer, size or precision: {theirs.encoding}, "
                f"where this reward has {self.encoding}"
            )
        if isinstance(theirs.items, Tensor) and theirs.items.shape[1:] != self._grid:
            raise ValueError(f"the bank's grids are not of this reward's shape {list(self._grid)}")
        return ours, theirs

    def _tokens(self, ours: Images, theirs: References) -> tuple[Tensor, Tensor]:
        device = self.device or ours.device
        tokens = self.tokenizer.tokens(ours, self.size, device, self.precision, self.backend)
        return tokens, self.reference_tokens(theirs, tokens.device)

    def reference_tokens(self, theirs: References, device: torch.device) -> Tensor:
        """The tokens of all parsed references on `device`, encoded if they are images."""
        if isinstance(theirs.items, Tensor):
            return to_device(theirs.items, device)
        return self.tokenizer.tokens(theirs.items, self.size, device, self.precision, self.backend)

    def _score(self, tokens: Tensor, others: Tensor) -> Tensor:
        return self.score_tokens(tokens, others, check=False)

    def explain_nan(self, ours: Images, theirs: References) -> NoReturn:
        """Raises the error for whatever made a score NaN."""
        ours.explain()
        if isinstance(theirs.items, Tensor):
            check_ids(theirs.items, "reference", self.index.id_limit)
        else:
            theirs.items.explain()
        raise ValueError("the tokenizer gave NaN, infinity or an id beyond the index's codebook")
