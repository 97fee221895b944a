"""Tokenizers: images to grids of token ids."""

from cige_fast.tokenizers.foreign import EncoderTokenizer, FunctionTokenizer
from cige_fast.tokenizers.loading import TokenizerLike, load_tokenizer
from cige_fast.tokenizers.protocol import Tokenizer
from cige_fast.tokenizers.vqgan import from_vqgan

__all__ = [
    "EncoderTokenizer",
    "FunctionTokenizer",
    "Tokenizer",
    "TokenizerLike",
    "from_vqgan",
    "load_tokenizer",
]
