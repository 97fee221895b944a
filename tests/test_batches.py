"""Decoding in batches, and unreadable images, in the library and in `cige index` and `bank`."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.data import batches
from cige_fast.data.batches import Unreadable, decoded, one_pass
from cige_fast.data.files import UnreadableImage
from cige_fast.index import build, resumable

CASES = Path(__file__).parent / "data/cases"
BAD = 3, 20, 39
SMALL = "--size", "32", "--device", "cpu"


def paint(number):
    pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
    pixels[0, 0] = number
    Image.fromarray(pixels).save(f"photos/{number:02}.png")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number in range(40):
        paint(number)
    for number in BAD:
        Path(f"photos/{number:02}.png").write_text("damaged")
    return sorted(Path("photos").iterdir())


def test_one_error_names_every_unreadable_image(files):
    everything = "(?s)3 unreadable images.*03.png.*20.png.*39.png"
    with pytest.raises(UnreadableImage, match=everything):
        one_pass(files, {"work": pytest.fail}, "reading")
    with pytest.raises(UnreadableImage, match=everything), Unreadable() as unreadable:
        for half in files[:20], files[20:]:
            one_pass(half, {"work": pytest.fail}, "reading", unreadable)


def test_skipped_images_are_reported(files, capsys):
    with Unreadable(skip=True) as unreadable:
        found = list(decoded(files, "reading", unreadable))
    good = [number for number in range(40) if number not in BAD]
    assert [place for batch in found for place in batch.positions] == good
    assert [pixels[0, 0, 0] for batch in found for pixels in batch.pixels] == good
    assert unreadable.kept(files) == [files[number] for number in good]
    assert unreadable.names == [str(files[number]) for number in BAD]
    assert capsys.readouterr().err.count("cannot read the image photos") == 3
    with pytest.raises(UnreadableImage, match="none of the 1 images"):
        unreadable.kept(files[3:4])


def test_large_images_make_small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 600)
    images = [np.zeros((10, 10, 3), np.uint8)] * 5
    assert [len(batch.pixels) for batch in decoded(images, "reading")] == [2, 2, 1]


@pytest.mark.parametrize("kind", ["index", "bank"])
def test_the_commands_name_or_skip_them(files, kind, capsys):
    def build_from(source, output, *options):
        status = main([kind, "build", source, "-o", output, *SMALL, *options])
        return status, capsys.readouterr().err.count("cannot read the image")

    assert build_from("photos", "skipped") == (1, 3) and not Path("skipped").exists()
    Path("list.csv").write_text("\n".join(["image", *map(str, files), "gone.png"]))
    assert build_from("list.csv", "listed", "--skip-unreadable") == (0, 4)
    assert build_from("photos", "skipped", "--skip-unreadable") == (0, 3)
    for number in BAD:
        files[number].unlink()
    assert build_from("photos", "clean") == (0, 0)
    if kind == "index":
        assert cige.Index.load("skipped").hash == cige.Index.load("clean").hash
    else:
        skipped, clean = map(cige.Bank.load, ["skipped", "clean"])
        assert skipped.keys == clean.keys and skipped.tokens.equal(clean.tokens)
    assert not list(Path().glob(".*"))


def test_a_resumed_index_remembers_what_it_left_out(files, monkeypatch, capsys):
    command = ["index", "build", "photos", "-o", "index", *SMALL]
    monkeypatch.setattr(resumable, "RUN_IMAGES", 8)
    write_run = build.write_run
    written = []

    def fill_the_disk(parts, path):
        if len(written) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(write_run(parts, path))

    with monkeypatch.context() as patched:
        patched.setattr(build, "write_run", fill_the_disk)
        assert main([*command, "--skip-unreadable"]) == 1
    assert capsys.readouterr().err == "cige: error: cannot write index: No space left on device\n"
    assert main(command) == 1
    assert "3 unreadable images" in capsys.readouterr().err
    paint(3)
    assert main([*command, "--skip-unreadable"]) == 0
    errors = capsys.readouterr().err
    assert "2 of 5 runs are done" in errors and "left out 2 unreadable images" in errors
    assert cige.Index.load("index").documents == 38


def test_an_image_with_two_captions_is_one_document(tmp_path, command):
    command("index", "build", CASES / "captioned-twice.csv", "-o", tmp_path / "index", *SMALL)
    assert cige.Index.load(tmp_path / "index").documents == 2


@pytest.mark.parametrize(
    "name, options, said, keys",
    [
        ("id-and-prompt.csv", [], "the column 'id'; --key chooses", ["1", "2"]),
        ("id-and-prompt.csv", ["--key", "prompt"], "the column 'prompt'", ["a cat", "a dog"]),
        ("captioned-twice.csv", [], "'prompt'", ["a cat", "one cat", "a dog", "one dog"]),
        ("spaced-prompt.csv", [], "'prompt'", ["a cat"]),
        ("metadata.jsonl", [], "the column 'text'", ["a cat", "a dog"]),
        ("with-masks.tar", [], "keyed by name", ["0", "1"]),
    ],
)
def test_a_bank_says_what_it_is_keyed_by(tmp_path, capsys, name, options, said, keys):
    output = str(tmp_path / "bank")
    assert main(["bank", "build", str(CASES / name), "-o", output, *SMALL, *options]) == 0
    bank = cige.Bank.load(output)
    assert said in capsys.readouterr().err and bank.keys == keys
    assert bank[[f"{keys[0]} "]].items.equal(bank[keys[:1]].items)
