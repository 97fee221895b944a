"""`Index`: a corpus's block counts, and their file."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from cige_fast.base import storage
from cige_fast.base.checks import as_integer
from cige_fast.base.storage import PathLike
from cige_fast.index.build import count_blocks
from cige_fast.ops.frequency import FrequencyTable
from cige_fast.ops.tokens import ID_LIMIT, MAX_N, TokensLike, as_tokens, check_ids
from cige_fast.tokenizers import Tokenizer, TokenizerLike, load_tokenizer

FORMAT_VERSION = 1
MAX_DOCUMENTS = 2**31 - 2


def check_corpus(documents: int) -> None:
    if documents < 2:
        raise ValueError(f"a corpus needs at least two images; this has {documents}")


class Index:
    """How many of a corpus's `documents` images hold each n×n block. See `build` and `load`."""

    def __init__(
        self,
        keys: Tensor,
        counts: Tensor,
        n: int,
        documents: int,
        tokenizer_hash: str | None = None,
        codebook_size: int | None = None,
    ) -> None:
        self.n = as_integer(n, "n", 1, MAX_N)
        self.documents = as_integer(documents, "documents", 2, MAX_DOCUMENTS)
        self.tokenizer_hash, self.codebook_size = tokenizer_hash, codebook_size
        self.id_limit = as_integer(codebook_size or ID_LIMIT, "codebook_size", 1, ID_LIMIT)
        types = keys.dtype, counts.dtype, keys.dim(), counts.shape
        if types != (torch.int64, torch.int32, 1, keys.shape):
            raise ValueError("keys must be an int64 vector, and counts an int32 one of its length")
        ordered, images = keys.numpy(), counts.numpy()
        if (ordered[1:] <= ordered[:-1]).any() or ((images < 1) | (images > documents)).any():
            raise ValueError("keys must ascend, and counts lie between 1 and the corpus's size")
        self.table = FrequencyTable(keys, counts)
        self._hash: str | None = None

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

        return cls.from_counts(*count_blocks(map(checked, batches), n, scratch), n, bound)

    @classmethod
    def from_counts(
        cls, keys: Tensor, counts: Tensor, documents: int, n: int, tokenizer: Tokenizer | None
    ) -> Self:
        check_corpus(documents)
        binding = (tokenizer.hash, tokenizer.codebook_size) if tokenizer else (None, None)
        return cls(keys, counts, n, documents, *binding)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        tensors, settings, digest = storage.load(path, "index", FORMAT_VERSION)
        try:
            index = cls(tensors["keys"], tensors["counts"], **settings)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid index: {error}") from error
        index._hash = digest
        return index

    def save(self, path: PathLike) -> None:
        storage.save(path, "index", FORMAT_VERSION, *self._contents())

    @property
    def hash(self) -> str:
        """SHA-256 of the contents: the same for the same corpus, in any order."""
        self._hash = self._hash or storage.digest(*self._contents())
        return self._hash

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if self.tokenizer_hash not in (None, tokenizer.hash):
            raise ValueError(
                f"the index was built with tokenizer {str(self.tokenizer_hash)[:12]}, not with "
                f"tokenizer {tokenizer.hash[:12]}; make one for it with `cige index build`"
            )

    def __repr__(self) -> str:
        return f"Index(n={self.n}, documents={self.documents}, blocks={len(self.table.keys)})"

    def _contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        names = "n", "documents", "tokenizer_hash", "codebook_size"
        tensors = {"keys": self.table.keys, "counts": self.table.counts}
        return tensors, {name: getattr(self, name) for name in names}
