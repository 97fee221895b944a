"""`Index`: a corpus's block counts, and their file."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.scalars import as_integer
from cige_fast.base.storage import PathLike
from cige_fast.index.build import Counts, count_blocks
from cige_fast.index.origin import assumed_tokenizer, origin_notes
from cige_fast.ops.frequency import FrequencyTable
from cige_fast.ops.tokens import ID_LIMIT, MAX_N, TokensLike, as_tokens, check_ids
from cige_fast.tokenizers import Tokenizer, TokenizerLike, load_tokenizer, loading

FORMAT_VERSION = 1
MAX_DOCUMENTS = 2**31 - 2


def check_corpus(documents: int) -> None:
    """Raises an error unless so many images are enough for an index."""
    if documents < 2:
        raise ValueError(f"a corpus needs at least two images; this has {documents}")


class Index:
    """How many of a corpus's `documents` images hold each n×n block. See `build` and `load`.

    Args:
        keys: the blocks' keys, as an ascending int64 vector.
        counts: how many images hold each, as an int32 vector.
        n: the side of a block.
        documents: how many images the corpus has.
        tokenizer_hash: that of the only tokenizer that the index may be used with, if any.
        codebook_size: that tokenizer's number of codes.
        adopt: whether to use `keys` and `counts` without a copy; nothing else may then use them.
    """

    def __init__(
        self,
        keys: Tensor,
        counts: Tensor,
        n: int,
        documents: int,
        tokenizer_hash: str | None = None,
        codebook_size: int | None = None,
        adopt: bool = False,
    ) -> None:
        self.n = as_integer(n, "n", 1, MAX_N)
        self.documents = as_integer(documents, "documents", 2, MAX_DOCUMENTS)
        self.tokenizer_hash = tokenizer_hash
        self.codebook_size = codebook_size
        self.id_limit = as_integer(codebook_size or ID_LIMIT, "codebook_size", 1, ID_LIMIT)
        if keys.dtype != torch.int64 or keys.dim() != 1:
            raise ValueError("keys must be an int64 vector")
        if counts.dtype != torch.int32 or counts.shape != keys.shape:
            raise ValueError("counts must be an int32 vector, with one count for each key")
        if (keys.numpy()[1:] <= keys.numpy()[:-1]).any():
            raise ValueError("keys must ascend")
        if counts.numpy().min(initial=1) < 1 or counts.numpy().max(initial=1) > documents:
            raise ValueError("counts must lie between 1 and the corpus's size")
        self.table = FrequencyTable(keys, counts, adopt)
        self._hash: str | None = None
        self._assumed_tokenizer: str | None = None

    @classmethod
    def build(
        cls,
        batches: Iterable[TokensLike],
        n: int = 2,
        tokenizer: TokenizerLike | None = None,
        *,
        scratch: PathLike | None = None,
    ) -> Self:
        """Counts the blocks of an iterable of [B, H, W] token tensors, one grid an image.

        With `tokenizer`, the index refuses every other tokenizer, and ids beyond its codebook.
        The work takes up to 8 bytes a token in the folder `scratch`, or in the temporary one.
        """
        n = as_integer(n, "n", 1, MAX_N)
        bound = None if tokenizer is None else load_tokenizer(tokenizer)

        def checked(batch: TokensLike) -> Tensor:
            tokens = as_tokens(batch, "each item of batches", n)
            check_ids(tokens, "batches", bound.codebook_size if bound else ID_LIMIT)
            return tokens

        return cls.from_counts(count_blocks(map(checked, batches), n, scratch), n, bound)

    @classmethod
    def from_counts(cls, counted: Counts, n: int, tokenizer: Tokenizer | None) -> Self:
        """The index of a corpus whose n×n blocks have been counted, bound to any `tokenizer`."""
        check_corpus(counted.documents)
        return cls(
            counted.keys,
            counted.counts,
            n,
            counted.documents,
            tokenizer_hash=tokenizer.hash if tokenizer else None,
            codebook_size=tokenizer.codebook_size if tokenizer else None,
            adopt=True,
        )

    @classmethod
    def load(cls, path: PathLike, *, mapped: bool = False) -> Self:
        """Reads a file that `save` or `cige index build` wrote into memory.

        A `mapped` index stays in its file, where processes share one copy of it. Nothing may then
        write into that file; `save` and the commands put a new file in its place, which is safe.
        """
        stored = storage.load(path, "index", FORMAT_VERSION, mapped=mapped)
        try:
            tensors = stored.tensors
            index = cls(tensors["keys"], tensors["counts"], **stored.settings, adopt=True)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid index: {error}") from error
        index._hash = stored.digest
        index._assumed_tokenizer = assumed_tokenizer(path)
        return index

    def save(self, path: PathLike) -> None:
        """Writes the index to one file, atomically."""
        notes = origin_notes(self._assumed_tokenizer)
        storage.save(path, "index", FORMAT_VERSION, self._tensors(), self._settings(), notes)

    @property
    def shipped_tokenizer(self) -> str | None:
        """The name of the shipped tokenizer that the index was built with, if it was."""
        if self.tokenizer_hash is None:
            return self._assumed_tokenizer
        return loading.shipped_name(self.tokenizer_hash)

    @property
    def hash(self) -> str:
        """SHA-256 of the contents: the same for the same corpus, in any order."""
        self._hash = self._hash or storage.digest(self._tensors(), self._settings())
        return self._hash

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raises an error that says what to pass, if the index is of another tokenizer."""
        if self.tokenizer_hash is None or self.tokenizer_hash == tokenizer.hash:
            return
        shipped = self.shipped_tokenizer
        wanted = f'tokenizer="{shipped}" (--tokenizer {shipped})' if shipped else "that tokenizer"
        given = loading.shipped_name(tokenizer.hash) or tokenizer.hash[:12]
        raise ValueError(
            f"the index was built with tokenizer {shipped or self.tokenizer_hash[:12]}, not with "
            f"tokenizer {given}; pass {wanted}, or make a new index with `cige index build`"
        )

    def __repr__(self) -> str:
        return f"Index(n={self.n}, documents={self.documents}, blocks={len(self.table.keys)})"

    def _tensors(self) -> dict[str, Tensor]:
        return {"keys": self.table.keys, "counts": self.table.counts}

    def _settings(self) -> dict[str, int | str | None]:
        return {
            "n": self.n,
            "documents": self.documents,
            "tokenizer_hash": self.tokenizer_hash,
            "codebook_size": self.codebook_size,
        }
