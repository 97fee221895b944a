import numpy as np
import pytest
from PIL import Image

from cige_fast.data import damage
from cige_fast.studies import correlation

stats = pytest.importorskip("scipy.stats")


def write(folder, images):
    folder.mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02}.bmp")
    return folder


@pytest.fixture
def backbone(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "--backbone", small_model("resnet"), "--backbone-size", 32


def test_the_swirl_is_scikit_images(photos):
    from skimage.transform import swirl

    expected = swirl(photos[0], (127.5, 127.5), 4, 25, preserve_range=True)
    assert np.abs(damage.swirl(photos[:1], 4)[0] - expected).max() < 0.51
    assert np.array_equal(damage.swirl(photos, 0), photos)


def test_rectangles_and_flat_colour():
    white = np.full((20, 40, 80, 3), 255, np.uint8)
    areas = (damage.rectangles(white, 0.25) == 0).mean((1, 2, 3))
    assert (areas > 1 / 16).all() and areas.max() <= 5 / 16
    assert (damage.flat(damage.letterbox(white, 0.2)) == 255).all()


def test_disturbance(photos, tmp_path, command, backbone, reward, small_model):
    clean, other = write(tmp_path / "clean", photos), write(tmp_path / "other", 255 - photos[:2])
    (tmp_path / "captions.csv").write_text(
        "image,caption\n" + "".join(f"0{i},photo {i}\n" for i in range(4))
    )
    text = "--captions", "captions.csv", "--clip", small_model("clip")
    found = command("study", "disturbance", clean, "--other", other, *backbone, *text, "--json")[
        "disturbances"
    ]
    assert len(found) == 6 and all(one["worse_at_every_level"]["cige"] for one in found.values())
    blur = found["Gaussian blur"]["values"]
    assert list(blur) == ["cige", "frechet_distance", "classifier_score", "clipscore"]
    assert blur["cige"][2] == pytest.approx(reward(damage.blur(photos, 2), photos).mean().item())
    assert found["contamination"]["values"]["cige"] == pytest.approx([1, 0.75, 0.5, 0.25], abs=0.05)
    assert Image.open("disturbance.png").info["cige_fast"] == reward.signature
    Image.fromarray(photos[0]).save("mine.png")
    command(
        "study", "disturbance", clean, "--other", other, "-o", "mine.png", fails="another picture"
    )


def test_sample_size_finds_the_standard_error_of_a_mean(
    photos, tmp_path, command, backbone, reward
):
    real = np.concatenate([photos[:, start : start + 64, :64] for start in range(0, 160, 32)])
    generated = damage.blur(real, 1)
    folders = (
        write(tmp_path / "real", real),
        "--generated",
        write(tmp_path / "generated", generated),
    )
    result = command("study", "sample-size", *folders, *backbone, "--repeats", 400, "--json")
    cige, scores = result["metrics"]["cige"], reward(generated, real).numpy()
    assert cige["spread"] == pytest.approx(scores.std(ddof=1) / np.sqrt(result["sizes"]), rel=0.15)
    assert (
        np.abs(cige["bias"]).max() < 0.01 and result["metrics"]["frechet_distance"]["bias"][0] > 0
    )
    assert "value on all 20" in command(
        "study", "sample-size", folders[0], "--cige-only", "--size", 32
    )


def test_correlation_over_folders_of_samples(photos, tmp_path, command, backbone, reward):
    noisy = [damage.noise(photos, share) for share in (0.1, 0.3, 0.5, 0.7, 0.9)]
    folders = [write(tmp_path / f"step{i}", images) for i, images in enumerate(noisy)]
    rest = "--reference", write(tmp_path / "real", photos), *backbone
    result = command("study", "correlation", *folders, *rest, "--json")
    cige, distance = zip(*(point.values() for point in result["checkpoints"].values()), strict=True)
    assert cige == pytest.approx([reward(images, photos).mean().item() for images in noisy])
    assert result["pearson"]["interval"] == pytest.approx(
        stats.pearsonr(cige, distance).confidence_interval()
    )
    assert result["spearman"]["value"] == pytest.approx(-1) and "Pearson -0." in correlation.table(
        result
    )
    command("study", "correlation", *folders[:3], *rest, fails="4 or more")


def test_settings(photos, tmp_path, command, reward, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean, corpus = write(tmp_path / "clean", photos), write(tmp_path / "corpus", photos[:, ::-1])
    rows = {
        (row["beta"], row["tf"]): row
        for row in command("study", "settings", clean, "--json")["rows"]
    }
    assert rows[0.25, "count"]["blurred"] == pytest.approx(
        reward(damage.blur(photos, 4), photos).mean().item()
    )
    assert rows[0, "count"]["unrelated"] > rows[0.75, "count"]["unrelated"]
    assert rows[0.25, "log"]["flat"] < rows[0.25, "count"]["flat"]
    table = command("study", "settings", clean, "--corpus", corpus, "--size", 32)
    assert [table.count(f"\n| {n} |") for n in (1, 2, 3)] == [3, 12, 12]
