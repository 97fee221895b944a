"""Folders, batches, shards, Parquet files and manifests."""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cige_fast.data.files import UnreadableImage, read_any
from cige_fast.data.sources import parquet, read_pairs, read_source

CASES = Path(__file__).parent / "data/cases"
PIXELS = np.random.default_rng(0).integers(256, size=(3, 5, 6, 3), dtype=np.uint8)
TEXTS = ["a cat", "a dog", "a cat"]


def png(number):
    file = io.BytesIO()
    Image.fromarray(PIXELS[number]).save(file, "PNG")
    return file.getvalue()


def contents(source, **options):
    """The number of the picture under each name."""
    entries = read_source(source, **options).entries
    return {entry.name: PIXELS.tolist().index(read_any(entry.item).tolist()) for entry in entries}


def keys(source, **options):
    return [entry.keys for entry in read_source(source, **options).entries]


def captions(source):
    return [entry.captions for entry in read_source(source).entries]


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as shard:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            shard.addfile(member, io.BytesIO(data))


def write_shard(path, numbers):
    members = {}
    for number in numbers:
        members[f"./s.1/{number}.PNG"] = png(number)
        members[f"./s.1/{number}.depth.png"] = png(2 - number)
        members[f"./s.1/{number}.txt"] = f"{TEXTS[number]}\n".encode()
        members[f"./s.1/{number}.json"] = b"{}"
        members[f"./s.1/._{number}.png"] = b""
    write_tar(path, members)


def test_listing_needs_no_torch():
    program = "import sys, cige_fast.data.sources; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_folders_and_patterns(tmp_path, capsys):
    (tmp_path / "sub").mkdir()
    for number, name in enumerate(["x.y.PNG", "sub/1.png", "cafe\u0301.png"]):
        (tmp_path / name).write_bytes(png(number))
    for name in "notes.txt", ".hidden.png", "photo.jxl", "metadata.csv":
        (tmp_path / name).touch()
    (tmp_path / "sub/up").symlink_to(tmp_path)
    assert contents(tmp_path) == {"caf\u00e9": 2, "sub/1": 1, "x.y": 0}
    assert "photo.jxl" in capsys.readouterr().err
    (tmp_path / "sub/up").unlink()
    assert contents(tmp_path / "*") == contents(tmp_path)
    assert contents(tmp_path / "{x.y.PNG,sub/*.png}") == {"x.y": 0, "sub/1": 1}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_sample_batches(tmp_path, save):
    save(tmp_path / "a.npz", PIXELS, np.arange(3))
    assert contents(tmp_path / "a.npz") == {"0": 0, "1": 1, "2": 2}
    assert read_source(tmp_path / "a.npz").items == read_source(tmp_path / "a.npz").items
    save(tmp_path / "b.npz", PIXELS[1:2])
    assert contents(tmp_path) == {"a/0": 0, "a/1": 1, "a/2": 2, "b/0": 1}
    save(tmp_path / "grey.npz", PIXELS[..., :1])
    for name in "a.npz", "grey.npz":
        pixels = read_any(read_source(tmp_path / name).items[0])
        assert pixels.shape == (5, 6, 3) and pixels.flags.writeable


@pytest.mark.parametrize("array", [PIXELS / 255, PIXELS.transpose(0, 3, 1, 2), np.array([{}])])
def test_batches_of_other_arrays(tmp_path, array):
    np.savez(tmp_path / "a.npz", array)
    with pytest.raises(ValueError, match="a.npz: arr_0 must be"):
        read_source(tmp_path / "a.npz")


def test_a_damaged_batch_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", np.zeros((4, 256, 256, 3), np.uint8))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(ValueError, match="a.npz is damaged"):
        read_source(tmp_path / "a.npz")


def test_the_digest_follows_the_contents(tmp_path):
    digests = []
    for pixels in PIXELS, PIXELS, PIXELS[::-1]:
        np.savez(tmp_path / "a.npz", pixels)
        digests.append(read_source(tmp_path / "a.npz").digest())
    assert digests[0] == digests[1] != digests[2]


def test_shards(tmp_path):
    write_shard(tmp_path / "00.tar", [0])
    write_shard(tmp_path / "01.tar.gz", [1])
    write_shard(tmp_path / "02.tar.gz", [2])
    (tmp_path / "00.parquet").touch()
    expected = {"s.1/0": 0, "s.1/1": 1, "s.1/2": 2}
    assert contents(tmp_path) == contents(tmp_path / "{00..02}.tar*") == expected
    assert captions(tmp_path) == keys(tmp_path, key="caption") == [(text,) for text in TEXTS]
    assert list(contents(tmp_path, image="depth").values()) == [2, 1, 0]
    with pytest.raises(FileNotFoundError, match="03.tar.gz"):
        read_source(tmp_path / "{01..03}.tar.gz")


def test_masks_are_not_images_to_score(tmp_path):
    source = read_source(CASES / "with-masks.tar")
    assert [entry.name for entry in source.entries] == ["0", "1"]
    assert all(np.array_equal(read_any(item), read_any(CASES / "a.png")) for item in source.items)

    path = tmp_path / "a.tar"
    write_tar(path, {"0.left.png": png(0), "0.right.png": png(1)})
    with pytest.raises(ValueError, match="left.png and right.png.*--image-field"):
        read_source(path)
    assert contents(path, image="right.png") == {"0": 1}
    assert contents(path, image="all") == {"0.left": 0, "0.right": 1}
    write_tar(path, {"0.png": png(0), "0.seg.png": png(1), "1.seg.png": png(1)})
    with pytest.raises(ValueError, match="sample '1' has seg.png"):
        read_source(path)
    write_tar(path, {"0.image.png": png(0)})
    assert contents(path) == {"0": 0}


@pytest.mark.parametrize("size", [0, 600, 1024, 3072])
def test_a_truncated_shard_is_never_read_in_part(tmp_path, size):
    write_shard(tmp_path / "0.tar", [0, 1])
    (tmp_path / "0.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:size])
    with pytest.raises(ValueError, match="0.tar"):
        read_source(tmp_path)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_what_datasets_reads_and_writes(tmp_path, name, monkeypatch, capsys):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    train = tmp_path / "folder/train"
    train.mkdir(parents=True)
    names = ["z.png", "a.png", "m.png"]
    for number, file in enumerate([*names, "unlisted.png"]):
        (train / file).write_bytes(png(number % 3))
    table = datasets.Dataset.from_dict({"file_name": names, "text": TEXTS})
    (table.to_csv if name.endswith("csv") else table.to_json)(train / name)
    assert contents(train.parent) == {"train/z": 0, "train/a": 1, "train/m": 2}
    assert "unlisted.png" in capsys.readouterr().err

    loaded = datasets.load_dataset("imagefolder", data_dir=train.parent, cache_dir=tmp_path / "c")
    loaded["train"].to_parquet(tmp_path / "a.parquet")
    assert contents(tmp_path / "a.parquet") == contents(train / name) == {"z": 0, "a": 1, "m": 2}
    for source in train.parent, train / name, tmp_path / "a.parquet":
        assert keys(source) == captions(source) == [(text,) for text in TEXTS]
    raw = loaded["train"].cast_column("image", datasets.Image(decode=False))
    for column in loaded["train"]["image"], raw["image"]:
        assert np.array_equal([read_any(cell) for cell in column], PIXELS)


def test_parquet_shards_are_numbered_through(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(parquet, "SPOOL_BYTES", 1)
    images = [Image.fromarray(pixels) for pixels in PIXELS]
    table = datasets.Dataset.from_dict({"left": images, "right": images[::-1], "id": [5, 6, 7]})
    for shard in range(2):
        table.to_parquet(tmp_path / f"train-{shard}.parquet", batch_size=2)
    assert contents(tmp_path, image="right") == dict(zip("012345", [2, 1, 0] * 2, strict=True))
    assert keys(tmp_path / "train-0.parquet", image="left") == [("5",), ("6",), ("7",)]
    items = read_source(tmp_path, image="left").items
    for row in np.random.default_rng(0).integers(6, size=30):
        assert np.array_equal(read_any(items[row]), PIXELS[row % 3])
    with pytest.raises(ValueError, match="left, right; choose one with --image-field"):
        read_source(tmp_path)


def test_parquet_of_plain_bytes_and_its_faults(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    write_table = pytest.importorskip("pyarrow.parquet").write_table
    path = tmp_path / "a.parquet"
    write_table(pyarrow.table({"jpg": [png(0), None], "Caption": ["a cat", None]}), path)
    first, second = read_source(path).entries
    assert first.captions == ("a cat",) and np.array_equal(read_any(first.item), PIXELS[0])
    with pytest.raises(UnreadableImage, match="a.parquet:1: its cell is empty"):
        read_any(second.item)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="cannot read the Parquet file .*a.parquet"):
        read_source(path)
    write_table(pyarrow.table({"image": ["a.png"]}), path)
    with pytest.raises(ValueError, match="no column of image bytes"):
        read_source(path)


def test_awkward_manifests():
    with pytest.raises(ValueError, match="line 2: a quote is left open"):
        read_pairs(CASES / "open-quote.csv")
    assert keys(CASES / "quoted-prompts.tsv") == [
        ('"Red Hills" at dusk', "a bird"),
        ('"open sign on a door',),
    ]
    assert captions(CASES / "captioned-twice.csv") == [("a cat", "one cat"), ("a dog", "one dog")]
    by_text = [("a cat",), ("a dog",)]
    assert keys(CASES / "metadata.jsonl") == captions(CASES / "metadata.jsonl") == by_text
    assert keys(CASES / "id-and-prompt.csv") == [("1",), ("2",)]
    assert keys(CASES / "id-and-prompt.csv", key="Prompt") == by_text
    with pytest.raises(ValueError, match="only the columns id, prompt, image"):
        read_source(CASES / "id-and-prompt.csv", key="seed")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "d").mkdir()
    for name in "a.png", "b, \u00e9.png", "d/c.png":
        (tmp_path / name).touch()
    return tmp_path


PLAIN = 'generated,reference\na.png,"b, \u00e9.png"\na.png,d/c.png\n'
LINES = [{"generated": "a.png", "reference": name} for name in ("b, \u00e9.png", "d/c.png")]
NOTED = b"generated,reference,note\na.png,a.png,%s\nd/c.png,a.png,%s\n"


@pytest.mark.parametrize(
    "text, encoding",
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n").replace("d/", "d\\"), "utf-8-sig"),
        (PLAIN.replace("\n", "\r").strip(), "utf-8"),
        (PLAIN.replace("\u00e9", "e\u0301").replace(',"', ' , "').replace('"\n', '" \n'), "utf-8"),
        (PLAIN.replace("\n", ',"two\nlines, ""quoted"""\n').replace("two\n", "", 1), "utf-8"),
        ("generated\treference\na.png\tb, \u00e9.png\na.png\td/c.png", "utf-16"),
        (
            "sep=;\nRun 3;\n\n;Reference ;GENERATED\n"
            "0;b, \u00e9.png;a.png\n;;\n1; d/c.png ;a.png;\n",
            "utf-8",
        ),
        ("\n\n".join(map(json.dumps, LINES)), "utf-8-sig"),
        (json.dumps({"generated": "a.png", "reference": ["b, \u00e9.png", "d/c.png"]}), "utf-8"),
    ],
)
def test_manifests_as_people_save_them(folder, text, encoding):
    (folder / "pairs.csv").write_bytes(text.encode(encoding))
    [pair] = read_pairs(folder / "pairs.csv").pairs
    assert (pair.name, pair.generated) == ("a", folder / "a.png")
    assert pair.references == (folder / "b, \u00e9.png", folder / "d/c.png")


@pytest.mark.parametrize(
    "data, message",
    [
        (PLAIN.encode("cp1252"), "save it as UTF-8"),
        (b"a.png,a.png\n", "no header line"),
        (b"generated,reference\n", "no pairs"),
        (b"generated,reference\na.png,\n", "line 2: reference"),
        (b"generated,reference\n\na.png,z.png\n", "line 3: no such file"),
        (PLAIN.replace('"', "").encode(), "line 2: more cells"),
        (NOTED % (b'"open', b'a ruler of 12"'), "line 2: a quote is left open"),
        (NOTED % (b"fine", b'"Red Hills" at dusk'), "line 3: .*text follows it"),
        (b'{"generated": "a.png", "reference": "a.png"}\n{"generated"', "line 2"),
    ],
)
def test_manifest_mistakes_name_their_line(folder, data, message):
    (folder / "pairs.csv").write_bytes(data)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        read_pairs(folder / "pairs.csv")


def test_all_missing_files_are_named_at_once(folder):
    (folder / "list.csv").write_text("image\ny.png\na.png\n./a.png\nz.png")
    with pytest.raises(FileNotFoundError, match="(?s)line 2: .*y.png.*line 5: .*z.png"):
        read_source(folder / "list.csv")
    assert len(read_source(folder / "list.csv", missing_ok=True)) == 3
