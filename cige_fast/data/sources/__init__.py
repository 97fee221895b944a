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

Named = list[tuple[str, Item]]


def list_source(source, distinct=False):  # type: ignore[no-untyped-def]
    found = read_source(source)
    if distinct:
        found.by_name()
    return [(entry.name, entry.item) for entry in found.entries]


def pair_images(generated, reference):  # type: ignore[no-untyped-def]
    pairs = pair_sources(read_source(generated), read_source(reference)).pairs
    return {pair.name: (pair.generated, list(pair.references)) for pair in pairs}
