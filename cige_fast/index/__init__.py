"""The document-frequency index of a corpus."""

from cige_fast.index.table import Index

__all__ = ["Index"]
