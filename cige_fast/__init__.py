"""CIGE, CIDEr for images: a fast, exact reward and metric for image generation."""

from cige_fast.bank import Bank
from cige_fast.index import Index
from cige_fast.ops.codebook import Codebook
from cige_fast.reward import Reward
from cige_fast.scoring import score_tokens
from cige_fast.tokenizers import load_tokenizer
from cige_fast.version import __version__

__all__ = ["Bank", "Codebook", "Index", "Reward", "__version__", "load_tokenizer", "score_tokens"]
