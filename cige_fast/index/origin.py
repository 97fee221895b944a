"""Which tokenizer an index or a bank was used with, where its settings name none.

Up to release 0.2.0 the default was "vqvae", and files said nothing of it. Later ones have a note,
outside their digests, which is empty unless they were saved again from such a file.
"""

from cige_fast.base import storage

_NOTE = "assumed_tokenizer"


def assumed_tokenizer(path: storage.PathLike) -> str | None:
    """The shipped tokenizer that the file's tokens are taken to be of, if any."""
    return storage.metadata_of(path).get(_NOTE, "vqvae") or None


def origin_notes(assumed: str | None) -> dict[str, str]:
    """The notes for `storage.save` that `assumed_tokenizer` reads."""
    return {_NOTE: assumed or ""}
