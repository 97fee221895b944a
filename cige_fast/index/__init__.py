"""The document-frequency index of a corpus."""

from cige_fast.index.resumable import build_index
from cige_fast.index.table import Index

__all__ = ["Index", "build_index"]
