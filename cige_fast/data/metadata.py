"""Taking the metadata out of a PNG or JPEG file.

Pillow refuses a sound picture if its text or colour profile is very large, or some of its metadata
is malformed. Its limits are global, so raising them would change the program that we run in.
"""

from typing import NamedTuple

_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"
_JPEG_START = b"\xff\xd8"
_JPEG_SCAN = 0xDA
_JPEG_APPLICATIONS = range(0xE0, 0xF0)
# These two segments say how the colours are coded, if they are whole.
_JPEG_COLOUR_SEGMENTS = b"JFIF", b"Adobe"
_JPEG_COLOUR_BYTES = 12


class Stripped(NamedTuple):
    """A file with only what its pixels depend on, and the EXIF block that it had, if any."""

    data: bytes
    exif: bytes


def stripped(data: bytes) -> Stripped | None:
    """A PNG or JPEG file without its metadata; None for any other file."""
    if data.startswith(_PNG_START):
        return _stripped_png(data)
    if data.startswith(_JPEG_START):
        return _stripped_jpeg(data)
    return None


def _stripped_png(data: bytes) -> Stripped:
    kept = [_PNG_START]
    exif = b""
    start = len(_PNG_START)
    while start < len(data):
        # A chunk is its body's length, its kind, the body and a checksum.
        end = start + 12 + int.from_bytes(data[start : start + 4])
        kind = data[start + 4 : start + 8]
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(data[start:end])
        elif kind == b"eXIf":
            exif = data[start + 8 : end - 4]
        elif not kind.isalpha():  # the rest is damaged
            break
        start = end
    return Stripped(b"".join(kept), exif)


def _stripped_jpeg(data: bytes) -> Stripped:
    kept = [_JPEG_START]
    exif = b""
    start = len(_JPEG_START)
    # A segment is 0xFF, its kind, the length of the rest, and its body.
    while start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] != _JPEG_SCAN:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        body = data[start + 4 : end]
        is_of_colour = body.startswith(_JPEG_COLOUR_SEGMENTS) and len(body) >= _JPEG_COLOUR_BYTES
        if data[start + 1] not in _JPEG_APPLICATIONS or is_of_colour:
            kept.append(data[start:end])
        elif body.startswith(b"Exif\0\0"):
            exif = exif or body
        start = end
    kept.append(data[start:])
    return Stripped(b"".join(kept), exif)
