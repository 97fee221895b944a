"""Images with names, keys and captions, from however they are stored, and their pairing."""

from cige_fast.data.sources.entries import Entry, Item, Source
from cige_fast.data.sources.listing import list_images, read_source
from cige_fast.data.sources.pairing import pair_sources, pair_with_keys
from cige_fast.data.sources.pairs import Pair, Pairing, read_pairs

__all__ = [
    "Entry",
    "Item",
    "Pair",
    "Pairing",
    "Source",
    "list_images",
    "pair_sources",
    "pair_with_keys",
    "read_pairs",
    "read_source",
]
