"""A temporary file for what must be unpacked before threads can read it at any offset."""

import functools
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO

from cige_fast.base import storage


class Spool:
    """One nameless file for all of a source's archives, so a kill leaves nothing behind."""

    def __init__(self) -> None:
        self.size = 0

    @functools.cached_property
    def file(self) -> IO[bytes]:
        """The open file, which is made when it is first needed."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, chunks: Iterable[bytes]) -> int:
        """Adds these bytes at the end, and gives the offset of the first."""
        start = self.size
        for chunk in chunks:
            with storage.naming_write_errors(f"in {tempfile.gettempdir()} (TMPDIR moves it)"):
                self.file.seek(self.size)
                self.file.write(chunk)
                self.file.flush()
            self.size += len(chunk)
        return start
