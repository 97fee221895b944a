import numpy as np
import pytest
from PIL import Image

from cige_fast.data.files import read_image
from cige_fast.data.sources import pair_images


@pytest.fixture
def picture(photos):
    return Image.fromarray(photos[0, 40:90, 70:150])


@pytest.mark.parametrize(
    "mode, name",
    [
        ("L", "a.png"),
        ("P", "a.gif"),
        ("RGBA", "a.PNG"),
        ("LA", "a.png"),
        ("CMYK", "a.tiff"),
        ("1", "a.bmp"),
    ],
)
def test_modes(picture, tmp_path, mode, name):
    picture.convert(mode).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), picture.convert(mode).convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_sixteen_bits_are_scaled(picture, tmp_path, name):
    grey = picture.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), grey.convert("RGB"))


def test_what_is_transparent_shows_white(picture, tmp_path):
    picture.putalpha(0)
    picture.save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.webp"])
def test_exif_rotation(picture, tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), picture)


def test_unreadable_files_are_named(picture, tmp_path):
    picture.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("not an image")
    picture.save(tmp_path / "program.png", "EPS")
    Image.fromarray(np.full((4, 4), 300, np.float32)).save(tmp_path / "range.tiff")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=path.name):
            read_image(path)


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_pairing(tmp_path):
    make(
        tmp_path / "a",
        "1.png",
        "x.y.JPG",
        "sub/1.webp",
        "cafe\u0301.png",
        "notes.txt",
        ".hidden.png",
        ".cache/2.png",
    )
    make(tmp_path / "b", "1.jpeg", "x.y.png", "sub/1.png", "caf\u00e9.png", "._1.jpeg", "Thumbs.db")
    (tmp_path / "a" / "sub" / "up").symlink_to(tmp_path / "a")
    pairs = pair_images(tmp_path / "a", tmp_path / "b")
    assert list(pairs) == ["1", "caf\u00e9", "sub/1", "x.y"]
    assert pairs["sub/1"] == (tmp_path / "a/sub/1.webp", [tmp_path / "b/sub/1.png"])


@pytest.mark.parametrize(
    "names, message",
    [
        (["a/1.png", "b/1.png", "b/2.png"], "unpaired.*2.png"),
        (["a/1.png", "a/1.jpg", "b/1.png"], "1.jpg and .*1.png"),
        (["a/1.txt", "b/1.png"], "no images in"),
        (["a/1.png"], "no such file"),
    ],
)
def test_pairing_errors(tmp_path, names, message):
    make(tmp_path, *names)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pair_images(tmp_path / "a", tmp_path / "b")
