"""The guard that keeps a job from writing over someone's other files."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from cige_fast.base import storage


def check_output(
    path: Path, replaceable: Callable[[Path], bool], otherwise: str, suffixes: Sequence[str] = ()
) -> None:
    """Fails now, rather than after a long job, if `path` is unwritable or holds something else.

    Args:
        path: the file that will be written. Its folder is made if it is missing.
        replaceable: whether an existing file is an earlier result of the same kind.
        otherwise: completes the error "`path` exists and ...".
        suffixes: the endings that the name may have, in lower case; by default, any.
    """
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"--output must end in {' or '.join(suffixes)}, not {path.name}")
    if path.exists() and not replaceable(path):
        raise FileExistsError(f"{path} exists and {otherwise}; choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def check_stored_output(path: storage.PathLike, kind: str) -> None:
    """`check_output` for a file that `storage.save` will write, such as an "index" or a "bank"."""

    def replaceable(old: Path) -> bool:
        is_empty = old.is_file() and old.stat().st_size == 0
        return is_empty or storage.holds(old, kind)

    check_output(Path(path), replaceable, f"is not a cige_fast {kind} file")
