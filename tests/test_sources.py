import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from cige_fast.data.files import read_any
from cige_fast.data.sources import list_source, manifest

PIXELS = np.random.default_rng(0).integers(256, size=(3, 5, 6, 3), dtype=np.uint8)


def contents(source):
    return {name: read_any(item).tolist() for name, item in list_source(source)}


def write_shard(path, numbers):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as shard:
        for number in numbers:
            for name in f"./s/{number}.PNG", f"./s/{number}.json", f"./s/._{number}.png":
                file, member = io.BytesIO(), tarfile.TarInfo(name)
                Image.fromarray(PIXELS[number]).save(file, "PNG")
                member.size = file.tell()
                shard.addfile(member, io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_sample_batches(tmp_path, save):
    save(tmp_path / "a.npz", PIXELS, np.arange(3))
    assert contents(tmp_path / "a.npz") == dict(zip("012", PIXELS.tolist(), strict=True))
    save(tmp_path / "b.npz", PIXELS[:1])
    assert list(contents(tmp_path)) == ["a/0", "a/1", "a/2", "b/0"]


@pytest.mark.parametrize("array", [PIXELS / 255, PIXELS.transpose(0, 3, 1, 2), np.array([{}])])
def test_batches_of_other_arrays(tmp_path, array):
    np.savez(tmp_path / "a.npz", array)
    with pytest.raises(ValueError, match="a.npz: arr_0 must be"):
        list_source(tmp_path / "a.npz")


def test_shards(tmp_path):
    write_shard(tmp_path / "0.tar", [0, 1])
    write_shard(tmp_path / "1.tar.gz", [2])
    expected = {f"s/{number}": pixels for number, pixels in enumerate(PIXELS.tolist())}
    assert contents(tmp_path) == contents(tmp_path / "*.tar*") == expected


@pytest.mark.parametrize("size", [0, 600, 1024, 3072])
def test_a_truncated_shard_is_never_read_in_part(tmp_path, size):
    write_shard(tmp_path / "0.tar", [0, 1])
    (tmp_path / "0.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:size])
    with pytest.raises(ValueError, match="0.tar"):
        list_source(tmp_path)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "d").mkdir()
    for name in "a.png", "b, \u00e9.png", "d/c.png":
        (tmp_path / name).touch()
    return tmp_path


PLAIN = 'generated,reference\na.png,"b, \u00e9.png"\na.png,d/c.png\n'
LINES = [{"generated": "a.png", "reference": name} for name in ("b, \u00e9.png", "d/c.png")]


@pytest.mark.parametrize(
    "text, encoding",
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n").replace("d/", "d\\"), "utf-8-sig"),
        (PLAIN.replace("\n", "\r").strip(), "utf-8"),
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
    assert manifest.pairs(folder / "pairs.csv") == {
        "a": (folder / "a.png", [folder / "b, \u00e9.png", folder / "d/c.png"])
    }


@pytest.mark.parametrize(
    "data, message",
    [
        (PLAIN.encode("cp1252"), "save it as UTF-8"),
        (b"a.png,a.png\n", "no header line"),
        (b"generated,reference\n", "no pairs"),
        (b"generated,reference\na.png,\n", "line 2: reference"),
        (b"generated,reference\n\na.png,z.png\n", "line 3: no such file"),
        (PLAIN.replace('"', "").encode(), "line 2: more cells"),
        (b'{"generated": "a.png", "reference": "a.png"}\n{"generated"', "line 2"),
    ],
)
def test_manifest_mistakes_name_their_line(folder, data, message):
    (folder / "pairs.csv").write_bytes(data)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        manifest.pairs(folder / "pairs.csv")
