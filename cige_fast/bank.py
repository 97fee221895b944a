"""`Bank`: tokenised references by key."""

import json
import numbers
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.data.images import ImageLike
from cige_fast.ops.tokens import ID_LIMIT, TokensLike, as_tokens, check_ids
from cige_fast.references import References
from cige_fast.tokenizers import TokenizerLike, load_tokenizer

FORMAT_VERSION = 1
Key = str | int | np.integer | Tensor | storage.PathLike  # a tensor must be a scalar


class MissingKeyError(KeyError, ValueError):
    __str__ = ValueError.__str__


def _as_key(key: Any) -> str:
    if isinstance(key, Tensor) and key.dim() == 0:
        key = key.item()
    if not isinstance(key, str | numbers.Integral | os.PathLike):
        raise TypeError(f"a key must be a string, an integer or a path, not {type(key).__name__}")
    return unicodedata.normalize(
        "NFC", os.fsdecode(key) if isinstance(key, os.PathLike) else str(key)
    )


def _as_keys(keys: Iterable[Key]) -> list[str]:
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list with one key for each sample, not {keys!r}")
    return [_as_key(key) for key in keys]


class Bank:
    """Tokenised references by key: `reward(images, bank[keys])` encodes only the images.

    `tokens` holds a grid for each of `keys`; a repeated key has several references. `encoding` is
    the `Reward.encoding` that made them, if known, and other rewards then refuse the bank.
    """

    def __init__(
        self, keys: Iterable[Key], tokens: TokensLike, encoding: str | None = None
    ) -> None:
        self.keys, self.encoding = _as_keys(keys), encoding
        if not (isinstance(tokens, Tensor) and tokens.dtype in (torch.int16, torch.int32)):
            tokens = as_tokens(tokens, "tokens", 1)
        as_tokens(tokens[:0], "tokens", 1)
        check_ids(tokens, "tokens", ID_LIMIT)
        if len(tokens) != len(self.keys) or not self.keys:
            raise ValueError(
                f"a bank needs one key for each grid, and at least one: "
                f"got {len(self.keys)} keys and {len(tokens)} grids"
            )
        self.tokens = compact(tokens)
        self._rows: dict[str, list[int]] = {}
        for row, key in enumerate(self.keys):
            self._rows.setdefault(key, []).append(row)

    @classmethod
    def build(
        cls,
        references: Mapping[Any, ImageLike | Sequence[ImageLike]],
        tokenizer: TokenizerLike | None = None,
        **options: Any,
    ) -> Self:
        """From a mapping of keys to an image or a list of images.

        `options` are those of a tokenizer's call: `size`, `precision`, `value_range` and so on.
        """
        encoder = load_tokenizer(tokenizer)
        pairs: list[tuple[Key, Any]] = [
            (key, image)
            for key, images in references.items()
            for image in (images if isinstance(images, list | tuple) else [images])
        ]
        tokens = encoder([image for _, image in pairs], **options)
        encoding = encoder.encoding(
            encoder.as_size(options.get("size")), options.get("precision", "fp32")
        )
        return cls([key for key, _ in pairs], tokens, encoding)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        tensors, settings, _ = storage.load(path, "bank", FORMAT_VERSION)
        return cls(
            json.loads(tensors["keys"].numpy().tobytes()), tensors["tokens"], settings["encoding"]
        )

    def save(self, path: storage.PathLike) -> None:
        keys = torch.from_numpy(np.frombuffer(bytearray(json.dumps(self.keys).encode()), np.uint8))
        storage.save(
            path,
            "bank",
            FORMAT_VERSION,
            {"keys": keys, "tokens": self.tokens},
            {"encoding": self.encoding},
        )

    def __getitem__(self, keys: Iterable[Key]) -> References:
        """The references for a list of keys, one key a sample."""
        try:
            rows = [self._rows[key] for key in _as_keys(keys)]
        except KeyError as error:
            raise MissingKeyError(
                f"the bank has no key {error}; its keys look like {self.keys[0]!r}"
            ) from None
        tokens = self.tokens.numpy()[[row for some in rows for row in some]].astype(np.int64)
        return References.ragged(
            torch.from_numpy(tokens), [len(some) for some in rows], self.encoding
        )

    def __contains__(self, key: Key) -> bool:
        return _as_key(key) in self._rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Bank(keys={len(self)}, references={len(self.keys)})"


def compact(tokens: Tensor) -> Tensor:
    """Ids on the CPU, in the smaller of int16 and int32 that holds them."""
    return tokens.to("cpu", torch.int16 if int(tokens.max()) < 2**15 else torch.int32)
