"""The paper's four studies, through `cige study`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cige_fast as cige
from cige_fast.data import damage
from cige_fast.studies import correlation

stats = pytest.importorskip("scipy.stats")


def write(name, images):
    folder = Path(name)
    folder.mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02}.bmp")
    return folder


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def backbone(small_model):
    return "--backbone", small_model("resnet"), "--backbone-size", 32


@pytest.fixture
def crops(photos):
    """Twenty pictures of 64 px."""
    return np.concatenate([photos[:, top : top + 64, 96:160] for top in range(0, 160, 32)])


def test_disturbance(photos, command, backbone, reward, small_model):
    clean = write("clean", photos)
    other = write("other", np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype="u1"))
    Path("captions.csv").write_text("image,caption\n00,one\n01,two\n02,three\n03,four\n")
    arguments = "study", "disturbance", clean, "--other", other
    text = "--captions", "captions.csv", "--clip", small_model("clip")
    found = command(*arguments, *backbone, *text, "--json")["disturbances"]

    assert len(found) == 6
    for trend in found.values():
        scores = trend["values"]["cige"]
        assert max(scores[1:]) < scores[0]
        assert trend["worse_at_every_level"]["cige"] == (np.diff(scores) < 0).all()
    # On four photos, the steps of the other two are too small to be sure of.
    for name in "Gaussian noise", "Gaussian blur", "black rectangles", "contamination":
        assert found[name]["worse_at_every_level"]["cige"]
    assert found["Gaussian noise"]["values"]["frechet_distance"][0] == pytest.approx(0, abs=1e-3)
    blur = found["Gaussian blur"]["values"]
    assert list(blur) == ["cige", "frechet_distance", "classifier_score", "clipscore"]
    assert blur["cige"][2] == pytest.approx(reward(damage.blur(photos, 2), photos).mean().item())
    assert found["contamination"]["values"]["cige"] == pytest.approx([1, 0.75, 0.5, 0.25], abs=0.1)
    assert Image.open("disturbance.png").info["cige_fast"] == reward.signature

    Image.fromarray(photos[0]).save("mine.png")
    command(*arguments, "-o", "mine.png", fails="mine.png exists")
    assert np.array_equal(Image.open("mine.png"), photos[0])
    command("study", "disturbance", clean, "--other", clean, "--cige-only", fails="in both sets")


def test_sample_size_finds_the_standard_error_of_a_mean(crops, command, backbone):
    generated = damage.blur(crops, 1)
    folders = write("real", crops), "--generated", write("generated", generated)
    options = "--repeats", 400, "--size", 64, "--json"
    result = command("study", "sample-size", *folders, *backbone, *options)

    found = result["metrics"]["cige"]
    scores = cige.Reward(size=64)(generated, crops).numpy()
    errors = scores.std(ddof=1) / np.sqrt(result["sizes"])
    assert found["spread"] == pytest.approx(errors, rel=0.15)
    assert (np.abs(found["bias"]) < 0.2 * errors).all()
    assert result["metrics"]["frechet_distance"]["bias"][0] > 0


def test_sample_size_takes_several_references_for_a_prompt(crops, command):
    write("images", crops)
    for name, numbers in ("generated", range(10)), ("real", range(10, 20)):
        rows = [f"images/{number:02}.bmp,prompt {number % 5}\n" for number in numbers]
        Path(f"{name}.csv").write_text("".join(["image,prompt\n", *rows]))
    options = "--cige-only", "--size", 64, "--json"
    result = command("study", "sample-size", "real.csv", "--generated", "generated.csv", *options)

    references = [[crops[10 + number % 5], crops[15 + number % 5]] for number in range(10)]
    expected = cige.Reward(size=64)(crops[:10], references).mean().item()
    assert result["metrics"]["cige"]["value"] == pytest.approx(expected)


def test_unreadable_images_are_all_named_or_left_out(crops, command):
    folder = write("real", crops)
    for name in "03.bmp", "19.bmp":
        (folder / name).write_text("not an image")
    arguments = "study", "sample-size", folder, "--cige-only", "--size", 32
    command(*arguments, fails=r"03\.bmp.*19\.bmp")
    assert not Path("sample-size.png").exists()
    assert "value on all 18" in command(*arguments, "--skip-unreadable")


def test_correlation_over_folders_of_samples(photos, command, backbone, reward):
    noisy = [damage.noise(photos, share) for share in (0.1, 0.25, 0.4, 0.55, 0.7)]
    folders = [write(f"step{number}", images) for number, images in enumerate(noisy)]
    options = "--reference", write("real", photos), *backbone
    result = command("study", "correlation", *folders, *options, "--json")

    scores = [point["cige"] for point in result["checkpoints"].values()]
    distances = [point["frechet_distance"] for point in result["checkpoints"].values()]
    assert scores == pytest.approx([reward(images, photos).mean().item() for images in noisy])
    expected = stats.pearsonr(scores, distances).confidence_interval()
    assert result["pearson"]["interval"] == pytest.approx(expected)
    assert result["spearman"]["value"] == pytest.approx(-1)
    assert correlation.table(result).notes[0].startswith("Pearson -")
    command("study", "correlation", *folders[:3], *options, fails="4 or more")


def test_settings(photos, command):
    clean = write("clean", photos)
    result = command("study", "settings", clean, "--json")
    rows = {(row["beta"], row["tf"]): row for row in result["rows"]}
    for tf in "count", "log":
        expected = cige.Reward(tf=tf)(damage.blur(photos, 4), photos).mean().item()
        assert rows[0.25, tf]["blurred"] == pytest.approx(expected)
    assert rows[0, "log"]["unrelated"] > rows[0.75, "log"]["unrelated"]

    corpus = write("corpus", photos[:, ::-1])
    table = command("study", "settings", clean, "--corpus", corpus, "--size", 32, "--format", "csv")
    assert [table.count(f"\n{n},") for n in (1, 2, 3)] == [3, 12, 12]
