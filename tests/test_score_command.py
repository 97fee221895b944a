"""`cige score`, its files and its page, and `cige explain`."""

import base64
import csv
import errno
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cige_fast as cige
from cige_fast.cli import main
from cige_fast.data import damage
from cige_fast.report import page
from cige_fast.report.panels import Panel
from tests.folders import write_images, write_manifest

FOLDERS = "generated", "reference"


@pytest.fixture
def blurred(photos, tmp_path, monkeypatch):
    """Twenty pairs of files: five times each photo, and its blurred copy."""
    monkeypatch.chdir(tmp_path)
    blurred = damage.blur(photos, 2)
    write_images("generated", {f"{i:02}.bmp": blurred[i % 4] for i in range(20)})
    write_images("reference", {f"{i:02}.PPM": photos[i % 4] for i in range(20)})
    return blurred


@pytest.fixture
def prompts(blurred):
    """Three samples and two references for each of two prompts."""
    names = "a cat, <b>asleep</b>", "=rocket"
    samples = [(names[i % 2], f"generated/{i:02}.bmp") for i in range(6)]
    references = [(names[i % 2], f"reference/{i:02}.PPM") for i in range(4)]
    write_manifest("samples.csv", ["prompt", "image"], samples)
    write_manifest("references.csv", ["prompt", "image"], references)
    return names


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_scores_are_the_rewards(blurred, command, reward, photos):
    result = command("score", *FOLDERS, "--json")
    expected = reward(blurred, photos).repeat(5)
    assert result["scores"] == {f"{i:02}": score for i, score in enumerate(expected.tolist())}
    assert result["mean"] == pytest.approx(expected.mean().item())
    assert result["interval"][0] < result["mean"] < result["interval"][1]
    assert (result["count"], result["signature"]) == (20, reward.signature)
    assert "name" in result["paired"] and "prompts" not in result


def test_one_pair_has_no_interval(blurred, command):
    pair = "reference/00.PPM", "reference/04.PPM"
    output = command("score", *pair, "--tf", "count", "--size", 128)
    assert output.startswith("CIGE 1.0000 over 1 pair\n") and "tf:count|resize:128x128" in output
    assert command("score", *pair, "--json")["interval"] is None


def test_every_kind_of_source_scores_the_same(blurred, photos, command):
    expected = list(command("score", *FOLDERS, "--json")["scores"].values())[:4]
    np.savez("generated.npz", blurred)
    np.savez("reference.npz", photos)
    rows = [(f"generated/0{i}.bmp", f"reference/0{i}.PPM") for i in range(4)]
    write_manifest("pairs.csv", FOLDERS, rows)
    for sources in ["generated.npz", "reference.npz"], ["pairs.csv"]:
        assert list(command("score", *sources, "--json")["scores"].values()) == expected


def test_all_bad_images_are_named_or_skipped(blurred, command):
    expected = command("score", *FOLDERS, "--json")["scores"]
    bad = "generated/01.bmp", "reference/12.PPM", "generated/19.bmp"
    for name in bad:
        Path(name).write_bytes(b"")
        del expected[Path(name).stem]
    command("score", *FOLDERS, fails="01.bmp.*12.PPM.*19.bmp|01.bmp.*19.bmp.*12.PPM")
    result = command("score", *FOLDERS, "--skip-unreadable", "--json")
    assert result["scores"] == expected and sorted(result["skipped"]) == sorted(bad)


def test_samples_are_scored_against_their_prompts_references(
    prompts, blurred, photos, reward, command, decodes
):
    result = command("score", "samples.csv", "references.csv", "--json", "-o", "scores.csv")
    assert len(decodes) == len(set(decodes)) == 10
    references = np.stack([photos[i % 2 :: 2] for i in range(6)])
    expected = reward(blurred[[0, 1, 2, 3, 0, 1]], references).double()
    assert list(result["scores"].values()) == expected.tolist()
    assert result["prompts"] == {
        prompt: {"mean": pytest.approx(expected[i::2].mean().item()), "count": 3}
        for i, prompt in enumerate(prompts)
    }
    assert result["interval"] == [0, 1]  # two prompts say little, however many their samples
    row = read_csv("scores.csv")[1]
    assert (row["prompt"], row["reference"]) == ("'=rocket", "reference/01.PPM | reference/03.PPM")
    assert "over 6 samples of 2 prompts" in command("score", "samples.csv", "references.csv")


def test_a_bank_brings_its_tokenizer_and_size(prompts, command):
    options = "--tokenizer", "vqvae", "--size", 128
    command("bank", "build", "references.csv", "-o", "bank", *options)
    expected = command("score", "samples.csv", "references.csv", *options, "--json")
    result = command("score", "samples.csv", "bank", "--json", "--report", "page.html")
    for part in "scores", "prompts", "signature":
        assert result[part] == expected[part]
    assert Path("page.html").read_text().count("<img") == 12
    command(
        "score", "samples.csv", "bank", "--tokenizer", "perceptual", fails="give --tokenizer vqvae"
    )
    command("score", "samples.csv", "bank", "--size", "native", fails="holds no pixels")


def test_shrinking_is_mentioned_and_the_native_size_avoids_it(blurred, photos, command, capsys):
    pair = "generated/00.bmp", "reference/00.PPM"
    for size, is_mentioned in ("128", False), ("120", True):
        assert main(["score", *pair, "--size", size, "--device", "cpu"]) == 0
        assert ("--size native" in capsys.readouterr().err) == is_mentioned
    write_images("wide", {"a.bmp": np.hstack(blurred[:2]), "b.bmp": np.hstack(photos[:2])})
    options = "--size", "native", "--json", "--report", "page.html"
    result = command("score", "wide/a.bmp", "wide/b.bmp", *options)
    assert result["mean"] == cige.Reward(size="native")(["wide/a.bmp"], ["wide/b.bmp"]).item()
    command("score", "wide/a.bmp", pair[1], *options, fails="a.bmp is 512×256 and .* is 256×256")


def test_files_of_scores(blurred, command, tmp_path):
    for path in tmp_path.glob("*/00.*"):
        path.rename(path.with_stem("=1+1"))
    Path("scores.csv").write_text("name,score\r\n01,0.5\r\n", "utf-8-sig")  # as 0.2.0 wrote it
    for name in "scores.csv", "scores.csv", "scores.json", "scores.json":
        result = command("score", *FOLDERS, "--json", "-o", name)
    assert json.loads(Path("scores.json").read_text()) == result
    rows = {row["name"]: row for row in read_csv("scores.csv")}
    assert len(rows) == 20 and float(rows["'=1+1"]["score"]) == result["scores"]["=1+1"]
    assert rows["01"]["reference"] == "reference/01.PPM"


@pytest.mark.parametrize(
    "option, name, content",
    [
        ("-o", "mine.json", '{"mean": 0.5, "std": 0.1}'),
        ("-o", "mine.csv", "\ufeffname,score,comment\n01,0.5,good\n"),
        ("--report", "mine.html", "<!doctype html><p>Mine"),
    ],
)
def test_a_users_own_file_is_kept(blurred, command, option, name, content):
    Path(name).write_text(content, "utf-8")
    command("score", *FOLDERS, option, name, fails=name)
    assert Path(name).read_text("utf-8") == content


def test_a_closed_standard_output_loses_no_file(blurred):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = "score", *FOLDERS, "-o", "scores.json", "--device", "cpu"
    done = subprocess.run(
        [sys.executable, "-m", "cige_fast", *arguments], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert done.returncode == 141 and b"rror" not in done.stderr
    assert json.loads(Path("scores.json").read_text())["count"] == 20


def test_a_failed_write_still_prints_the_result(blurred, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert main(["score", *FOLDERS, "-o", "scores.csv", "--device", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "over 20 pairs" in printed.out and "cannot write scores.csv" in printed.err


def test_the_page_shows_the_extremes_and_keeps_text_as_text(prompts, command):
    for _ in range(2):
        result = command("score", "samples.csv", "references.csv", "--json", "--report", "a.html")
    html = Path("a.html").read_text("utf-8")
    assert "&lt;b&gt;asleep" in html and "<b>" not in html and "<script" not in html
    shown = [float(score) for score in re.findall(r"<h3>([\d.]+)", html)]
    scores = sorted(round(score, 3) for score in result["scores"].values())
    assert shown == scores[:3] + scores[:2:-1]
    sources = re.findall(r'(?:src|href)="([^"]*)', html)
    assert len(sources) == 24 and all(source.startswith("data:image/") for source in sources)


def test_the_page_of_a_million_noisy_pairs_is_small():
    rng = np.random.default_rng(0)

    def render(height, width):
        noise = 255 * rng.integers(2, size=(height, width, 3), dtype=np.uint8)
        panel = Panel(noise, rng.random((height // 2, width // 2)))
        long = "<" * 10**5
        examples = [page.Example(long, 0.5, panel, panel, long, long)] * page.SHOWN
        return page.render(
            headline="CIGE",
            facts=[],
            scores=rng.random(10**6),
            prompts=[page.PromptMean(long, 0.5, 1)] * 20,
            worst=examples,
            best=examples,
        )

    assert len(render(448, 448).encode()) < 10**7
    picture = base64.b64decode(re.search('base64,([^"]*)', render(8, 32))[1])
    assert Image.open(io.BytesIO(picture)).size == (448, 112)


def test_explain_leaves_the_pictures_clean_and_maps_the_damage(photos, command, tmp_path):
    whole = np.asarray(Image.fromarray(photos[0]).resize((512, 512)))
    damaged = whole.copy()
    damaged[:192, :192] = whole[:192, :192].mean((0, 1)) * (np.indices((192, 192, 1))[0] % 16 < 8)
    write_images(tmp_path, {"a.png": damaged, "b.png": whole})
    pair = tmp_path / "a.png", tmp_path / "b.png"
    for _ in range(2):
        command("explain", *pair, "-o", tmp_path / "map.png")
    command("explain", *pair, "-o", pair[0], fails="exists")
    sheet = np.asarray(Image.open(tmp_path / "map.png"))
    assert (sheet[42:554, 16:528] == damaged).all() and (sheet[42:554, 544:1056] == whole).all()
    lightness = sheet[596:1108, 16:528].mean(2)
    assert lightness[:160, :160].mean() + 50 < lightness[256:, 256:].mean()
