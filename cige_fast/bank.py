"""`Bank`: tokenised references by key."""

import functools
import json
import numbers
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.choices import Precision
from cige_fast.data.images import ImageLike, Size
from cige_fast.data.sources.entries import comparable
from cige_fast.index.origin import assumed_tokenizer, origin_notes
from cige_fast.ops.tokens import ID_LIMIT, TokensLike, as_tokens, check_ids
from cige_fast.references import References
from cige_fast.reward import Reward
from cige_fast.tokenizers import TokenizerLike, load_tokenizer, loading

FORMAT_VERSION = 1
Key = str | int | np.integer | Tensor | storage.PathLike  # a tensor must be a scalar


class MissingKeyError(KeyError, ValueError):
    """A bank was asked for a key that it lacks."""

    __str__ = ValueError.__str__  # a KeyError would put its message in quotes


def _as_key(key: object) -> str:
    if isinstance(key, Tensor) and key.dim() == 0:
        key = key.item()
    if not isinstance(key, str | numbers.Integral | os.PathLike):
        raise TypeError(f"a key must be a string, an integer or a path, not {type(key).__name__}")
    text = os.fsdecode(key) if isinstance(key, os.PathLike) else str(key)
    return unicodedata.normalize("NFC", text)


def _as_keys(keys: Iterable[Key]) -> list[str]:
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list with one key for each sample, not {keys!r}")
    return [_as_key(key) for key in keys]


class Bank:
    """Tokenised references by key: `reward(images, bank[keys])` encodes only the images.

    A key that the bank lacks finds the one that differs from it only in white space.

    Args:
        keys: one for each grid. A repeated key has several references.
        tokens: the [R, H, W] grids.
        encoding: the `Reward.encoding` that made them, if known. Other rewards refuse the bank.
    """

    def __init__(
        self, keys: Iterable[Key], tokens: TokensLike, encoding: str | None = None
    ) -> None:
        self.keys = _as_keys(keys)
        self.encoding = encoding
        if isinstance(tokens, Tensor) and tokens.dtype in (torch.int16, torch.int32):
            as_tokens(tokens[:0], "tokens", 1)  # checks the shape, and makes no int64 copy
        else:
            tokens = as_tokens(tokens, "tokens", 1)
        check_ids(tokens, "tokens", ID_LIMIT)
        if len(tokens) != len(self.keys) or not self.keys:
            raise ValueError(
                f"a bank needs one key for each grid, and at least one: "
                f"got {len(self.keys)} keys and {len(tokens)} grids"
            )
        self.tokens = compact(tokens)
        self._assumed_tokenizer: str | None = None
        self._rows: dict[str, list[int]] = {}
        for row, key in enumerate(self.keys):
            self._rows.setdefault(key, []).append(row)

    @classmethod
    def build(
        cls,
        references: Mapping[Any, ImageLike | Sequence[ImageLike]],
        tokenizer: Reward | TokenizerLike | None = None,
        **options: Any,
    ) -> Self:
        """Tokenises references.

        Args:
            references: an image, or a list of images, for each key.
            tokenizer: the `Reward` that will use the bank, or whatever `load_tokenizer` takes.
            options: those of a tokenizer's call, such as `size`. A reward brings its own.
        """
        keys = []
        images: list[ImageLike] = []
        for key, given in references.items():
            own: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
            if not own:
                raise ValueError(f"the key {key!r} has no reference")
            keys += [_as_key(key)] * len(own)
            images += own
        if isinstance(tokenizer, Reward):
            if options:
                raise TypeError(f"the reward sets {', '.join(options)}; pass that to Reward")
            return cls(keys, tokenizer.tokenize(images), tokenizer.encoding)
        encoder = load_tokenizer(tokenizer)
        size = encoder.as_size(options.get("size"))
        encoding = encoder.encoding(size, options.get("precision", "fp32"))
        return cls(keys, encoder(images, **options), encoding)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Reads a file that `save` or `cige bank build` wrote into memory."""
        stored = storage.load(path, "bank", FORMAT_VERSION)
        try:
            keys = json.loads(stored.tensors["keys"].numpy().tobytes())
            bank = cls(keys, stored.tensors["tokens"], stored.settings["encoding"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid bank: {error}") from error
        bank._assumed_tokenizer = assumed_tokenizer(path)
        return bank

    def save(self, path: storage.PathLike) -> None:
        """Writes the bank to one file, atomically."""
        keys = torch.frombuffer(bytearray(json.dumps(self.keys).encode()), dtype=torch.uint8)
        storage.save(
            path,
            "bank",
            FORMAT_VERSION,
            tensors={"keys": keys, "tokens": self.tokens},
            settings={"encoding": self.encoding},
            notes=origin_notes(self._assumed_tokenizer),
        )

    @property
    def shipped_tokenizer(self) -> str | None:
        """The name of the shipped tokenizer that made the bank, if one did."""
        if self.encoding is None:
            return self._assumed_tokenizer
        return loading.shipped_name(self.encoding.partition("|")[0])

    @property
    def size(self) -> Size | None:
        """The height and width that its images were resized to, if that is recorded."""
        if self.encoding is None:
            return None
        height, width = self.encoding.split("|")[1].split("x")
        return int(height), int(width)

    @property
    def precision(self) -> Precision | None:
        """The precision that its images were encoded in, if that is recorded."""
        return None if self.encoding is None else cast(Precision, self.encoding.split("|")[2])

    def __getitem__(self, keys: Iterable[Key]) -> References:
        """The references for a list of keys, one key a sample."""
        rows = []
        counts = []
        for key in _as_keys(keys):
            own = self._rows_of(key)
            if own is None:
                raise MissingKeyError(
                    f"the bank has no key {key!r}; its keys look like {self.keys[0]!r}"
                )
            rows += own
            counts.append(len(own))
        tokens = self.tokens.numpy()[rows].astype(np.int64)
        return References.ragged(torch.from_numpy(tokens), counts, self.encoding)

    def __contains__(self, key: Key) -> bool:
        return self._rows_of(_as_key(key)) is not None

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Bank(keys={len(self)}, references={len(self.keys)})"

    def _rows_of(self, key: str) -> list[int] | None:
        return self._rows.get(key) or self._rows_by_words.get(comparable(key))

    @functools.cached_property
    def _rows_by_words(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for key, own in self._rows.items():
            rows.setdefault(comparable(key), []).extend(own)
        return rows


def compact(tokens: Tensor) -> Tensor:
    """Ids on the CPU, in the smaller of int16 and int32 that holds them."""
    return tokens.to("cpu", torch.int16 if int(tokens.max()) < 2**15 else torch.int32)
