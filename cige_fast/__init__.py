"""CIGE, CIDEr for images: a fast, exact reward and metric for image generation."""

from typing import TYPE_CHECKING

from cige_fast.base import lazy
from cige_fast.version import __version__

if TYPE_CHECKING:
    from cige_fast.bank import Bank
    from cige_fast.index import Index
    from cige_fast.ops.codebook import Codebook
    from cige_fast.reward import Reward
    from cige_fast.scoring import score_tokens
    from cige_fast.tokenizers import load_tokenizer
else:
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {
            "Bank": "bank",
            "Index": "index",
            "Codebook": "ops.codebook",
            "Reward": "reward",
            "score_tokens": "scoring",
            "load_tokenizer": "tokenizers",
        },
    )

__all__ = ["Bank", "Codebook", "Index", "Reward", "__version__", "load_tokenizer", "score_tokens"]
