"""Image files, in every form that `read_any` takes."""

import io
import multiprocessing
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from cige_fast.data import decoding
from cige_fast.data.files import EXTENSIONS, UnreadableImage, read_any, read_image

CASES = Path(__file__).parent / "data/cases"
PICTURE = Image.open(CASES / "picture.png").convert("RGB")
PIXELS = np.asarray(PICTURE)[40:90, 70:150]
GREY = PIXELS[..., 1]


@pytest.fixture
def picture():
    return Image.fromarray(PIXELS)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(pixels, expected):
    return np.abs(pixels.astype(int) - np.asarray(expected)).mean()


@pytest.mark.parametrize(
    "name, mode, tolerance",
    [
        ("rotated-grey.tif", "L", 0),
        ("rotated-odd-exif.jpg", "RGB", 5),
        ("planar-16-bit.tif", "RGB", 0),
        ("int32-holding-bytes.tif", "L", 0),
    ],
)
def test_awkward_files_show_the_picture(name, mode, tolerance):
    path = CASES / name
    with Image.open(path) as opened:
        for form in path, path.read_bytes(), opened:
            assert distance(read_any(form), PICTURE.convert(mode).convert("RGB")) <= tolerance


def test_heic_needs_its_extra(monkeypatch):
    pytest.importorskip("pi_heif")
    assert distance(read_image(CASES / "red.heic"), (200, 60, 40)) < 3
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(UnreadableImage, match=r"red.heic.*\[heic\]"):
        read_image(CASES / "red.heic")


@pytest.mark.parametrize("ending", sorted(EXTENSIONS - {".heic", ".heif"}))
def test_every_listed_format_is_read(picture, tmp_path, ending):
    picture.save(tmp_path / f"a{ending}")
    pixels = read_image(tmp_path / f"a{ending}")
    assert distance(pixels, PIXELS) < 8
    assert pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize(
    "mode, kind",
    [("L", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF"), ("1", "BMP")],
)
def test_modes(picture, mode, kind, monkeypatch):
    monkeypatch.setattr(decoding, "_BAND_PIXELS", 7 * picture.width)
    converted = picture.convert(mode)
    assert np.array_equal(read_any(encoded(converted, kind)), converted.convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(kind):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    assert (read_any(encoded(deep, kind)) == GREY[..., None]).all()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("layout", ["grey", "inverted", "interleaved", "planes"])
@pytest.mark.parametrize(
    "dtype, white",
    [("u1", 255), ("u2", 65535), ("i4", 255), ("u4", 65535), ("f4", 1), ("f8", 1)],
)
def test_tiffs_of_any_type_and_layout(dtype, white, layout, compression):
    shown = GREY if layout in ("grey", "inverted") else PIXELS
    stored = np.rot90(255 - shown if layout == "inverted" else shown) * (white / 255)
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        (np.moveaxis(stored, 2, 0) if layout == "planes" else stored).astype(dtype),
        photometric={"grey": "minisblack", "inverted": "miniswhite"}.get(layout, "rgb"),
        planarconfig="separate" if layout == "planes" else None,
        compression=compression,
        extratags=[(274, "H", 1, 6, True)],  # the orientation
    )
    assert (read_any(file) == np.atleast_3d(shown)).all()


def test_what_is_transparent_shows_white(picture):
    picture.putalpha(0)
    assert (read_any(encoded(picture)) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation(picture, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(picture.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True)
    assert np.array_equal(read_any(data), PIXELS)


def test_very_large_metadata(picture):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("workflow", "x" * 2**21, zip=True)
    exif = Image.Exif()
    exif[0x0112] = 3
    turned = picture.transpose(Image.Transpose.ROTATE_180)
    for options in {"pnginfo": notes}, {"icc_profile": bytes(2**21)}:
        assert np.array_equal(read_any(encoded(turned, exif=exif, **options)), PIXELS)


def test_malformed_metadata(picture):
    png = encoded(picture)
    for kind, body in (b"pHYs", b"x"), (b"eXIf", b"nonsense"), (b"iCCP", b"a\0\7"):
        chunk = struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)
        assert np.array_equal(read_any(png[:33] + chunk + png[33:]), PIXELS)
    jpeg = encoded(picture, "JPEG")
    for marker, body in (0xE0, b"JFIF"), (0xE1, b"Exif\0\0nonsense"), (0xE2, b"ICC_PROFILE\0"):
        segment = bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body
        assert np.array_equal(read_any(jpeg[:2] + segment + jpeg[2:]), read_any(jpeg))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_exif_block_stops_a_sound_photo(picture):
    exif = Image.Exif()
    exif.update({0x011A: 72.0, 0x0128: 2, 0x010F: "a maker", 0x0112: 1})
    expected = read_any(encoded(picture, "JPEG"))
    rng = np.random.default_rng(0)
    for _ in range(200):
        block = np.frombuffer(exif.tobytes(), np.uint8).copy()
        block[rng.integers(6, len(block), 3)] = rng.integers(13, size=3)
        pixels = read_any(encoded(picture, "JPEG", exif=block.tobytes()))
        assert pixels.sum() == expected.sum()  # however it was turned


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unreadable_files_are_named(picture, tmp_path):
    for kind in "JPEG", "PNG", "TIFF", "WEBP":
        (tmp_path / f"cut.{kind}").write_bytes(encoded(picture, kind)[:-300])
    (tmp_path / "text.png").write_text("not an image")
    (tmp_path / "empty.png").touch()
    picture.save(tmp_path / "program.png", "EPS")
    tifffile.imwrite(tmp_path / "range.tiff", GREY.astype(np.float32))
    tifffile.imwrite(tmp_path / "negative.tiff", -GREY.astype(np.int16))
    tifffile.imwrite(tmp_path / "nan.tiff", np.full((4, 4, 3), np.nan), photometric="rgb")
    for path in [*tmp_path.iterdir(), tmp_path / "missing.png", tmp_path]:
        with pytest.raises(UnreadableImage, match=path.name):
            read_image(path)


def test_bytes_file_objects_and_cells(picture, tmp_path):
    data = encoded(picture)
    path = tmp_path / "a.png"
    path.write_bytes(data)
    just_written = io.BytesIO()
    picture.save(just_written, "PNG")

    class Stream:
        read = io.BytesIO(data).read

    with path.open("rb") as file:
        forms = [data, bytearray(data), memoryview(data), just_written, file, file, Stream()]
        forms += [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
        assert all(np.array_equal(read_any(form), PIXELS) for form in forms)
    with pytest.raises(UnreadableImage, match=r"reference\[3\]"):
        read_any(data[:50], "reference[3]")
    for wrong in None, {"url": "a.png"}, io.StringIO():
        with pytest.raises(TypeError, match=r"reference\[3\]"):
            read_any(wrong, "reference[3]")


def test_accents_match_in_either_spelling(picture, tmp_path):
    (tmp_path / "caf\u00e9").mkdir()
    picture.save(tmp_path / "caf\u00e9/the\u0301.png")
    assert np.array_equal(read_any(tmp_path / "cafe\u0301/th\u00e9.png"), PIXELS)


def test_threads_may_share_a_lazy_image_or_a_file_object():
    data = encoded(PICTURE)
    shared = [Image.open(io.BytesIO(data))] * 8 + [io.BytesIO(data)] * 8
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(pixels, PICTURE) for pixels in pool.map(read_any, shared))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_reads_too(picture):
    files = [encoded(picture, kind) for kind in ("JPEG", "AVIF", "TIFF")]
    expected = [read_any(file) for file in files]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.map_async(read_any, files).get(30), expected)


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}], ids=str
)
def test_a_jpeg_gives_pillows_pixels_by_the_quick_way_too(photos, tmp_path, options):
    path = tmp_path / "photo.jpg"
    Image.fromarray(photos[0, :77, :131]).save(path, **options)
    expected = np.asarray(Image.open(path))
    lazy = Image.open(path)
    for given in path, lazy, lazy:
        assert np.array_equal(read_any(given), expected)
    assert np.array_equal(np.asarray(lazy), expected)
    halved = Image.open(path)
    halved.draft("RGB", (65, 38))
    assert read_any(halved).shape == (39, 66, 3)
