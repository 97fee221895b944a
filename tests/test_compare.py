"""`cige compare`, and the PSNR, SSIM and stream of pairs beneath it."""

import csv
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from cige_fast.data import damage
from cige_fast.data.sources import Pair
from cige_fast.metrics import pixels, psnr, ssim
from cige_fast.metrics.paired import PairScorer
from tests.folders import write_images, write_manifest

MODELS = "poor", "best_x4", "fair"
AGAINST = "--reference", "truth"


@pytest.fixture
def outputs(photos, tmp_path, monkeypatch):
    """Eight references, and three models' images of them under the names that tools write."""
    monkeypatch.chdir(tmp_path)
    truth = np.concatenate([photos[:, :96, 64:192], photos[:, 96:192, 64:192]])
    outputs = {"truth": truth}
    write_images("truth", {f"img{i}.bmp": image for i, image in enumerate(truth)})
    for model, sigma, ending in zip(MODELS, (4, 0.7, 2), ("", "_x4_SwinIR", "-out"), strict=True):
        outputs[model] = damage.blur(truth, sigma)
        write_images(model, {f"img{i}{ending}.png": one for i, one in enumerate(outputs[model])})
    return outputs


def their_ssim(ours, theirs):
    return structural_similarity(ours, theirs, channel_axis=-1)


@settings(max_examples=40)
@given(st.integers(7, 70), st.integers(7, 40), st.sampled_from([2, 40, 256]), st.integers(0, 99))
def test_psnr_and_ssim_equal_scikit_images(height, width, levels, seed):
    rng = np.random.default_rng(seed)
    ours, theirs = 255 - rng.integers(levels, size=(2, height, width, 3)).astype(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "_STRIP", 1)
        assert psnr(ours, theirs) == pytest.approx(peak_signal_noise_ratio(theirs, ours), abs=1e-9)
        assert ssim(ours, theirs) == pytest.approx(their_ssim(ours, theirs), abs=1e-6)


def test_the_ends_of_psnr_and_ssim():
    white = np.full((200, 200, 3), 255, np.uint8)
    assert (psnr(white, white), ssim(white, white), psnr(white, 0 * white)) == (math.inf, 1, 0)
    with pytest.raises(ValueError, match="7×7"):
        ssim(white[:6], white[:6])
    with pytest.raises(ValueError, match="uint8"):
        psnr(white / 255, white)


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=4, unique=True), min_size=1),
    st.sets(st.integers(0, 9), max_size=3),
    st.integers(1, 5),
)
def test_any_pairs_are_scored_from_one_stream(links, bad, batch_size):
    images = np.random.default_rng(0).integers(256, size=(10, 2, 2, 3), dtype=np.uint8)
    pairs = [Pair(str(i), first, tuple(rest), str(rest)) for i, (first, *rest) in enumerate(links)]
    scorer = PairScorer(pairs, ["psnr"], None)
    assert sorted(scorer.items) == sorted({image for link in links for image in link})
    for start in range(0, len(scorer.items), batch_size):
        scorer.add({i: images[i] for i in scorer.items[start : start + batch_size] if i not in bad})
    scorer.gather()
    expected = {
        number: np.mean([psnr(images[first], images[i]) for i in set(rest) - bad])
        for number, (first, *rest) in enumerate(links)
        if first not in bad and set(rest) - bad
    }
    if not expected:
        with pytest.raises(ValueError, match="no pair is left"):
            scorer.scores()
        return
    scores = scorer.scores()
    assert scores.scored.nonzero()[0].tolist() == list(expected)
    assert scores.values["psnr"][scores.scored] == pytest.approx(list(expected.values()))


def test_only_the_images_of_unfinished_pairs_are_held():
    pairs = [Pair("", (model, i), (i,), str(i)) for model in "abc" for i in range(50)]
    scorer = PairScorer(pairs, ["psnr"], None)
    alive = weakref.WeakValueDictionary()
    for item in scorer.items:
        alive[item] = image = np.zeros((1, 1, 3), np.uint8)
        scorer.add({item: image})
        assert len(alive) <= 2


def test_models_are_ranked_in_the_order_given(outputs, command, reward, decodes):
    result = command("compare", *MODELS, *AGAINST, "--metrics", "cige,psnr,ssim", "--json")
    assert len(decodes) == len(set(decodes)) == 32
    assert [model["name"] for model in result["models"]] == list(MODELS)
    truth = outputs["truth"]
    for model in result["models"]:
        images = outputs[model["name"]]
        means = {name: figures["mean"] for name, figures in model["metrics"].items()}
        assert means == pytest.approx(
            {
                "cige": reward(images, truth).mean().item(),
                "psnr": np.mean(list(map(peak_signal_noise_ratio, truth, images))),
                "ssim": np.mean(list(map(their_ssim, truth, images))),
            }
        )
        alone = command("score", model["name"], "truth", "--json")
        assert (model["mean"], model["interval"]) == (alone["mean"], alone["interval"])
        assert model["best"] == (model["name"] == "best_x4")
        assert model["best"] or (model["p_value"] < 0.05 and model["difference_interval"][1] < 0)
    evaluated = command("eval", "fair", "truth", "--metrics", "cige,psnr,ssim", "--json")
    for name, figure in evaluated["metrics"].items():
        expected = result["models"][2]["metrics"][name]
        assert (figure["value"], figure["interval"]) == (expected["mean"], expected["interval"])


@pytest.mark.parametrize("size", ["64", "native"])
def test_a_reference_is_encoded_once_for_all_models(outputs, command, reward, monkeypatch, size):
    kind = type(reward.tokenizer)
    encode = kind.encode
    counts = []

    def counting(self, pixels, *options):
        counts.append(len(pixels.values))
        return encode(self, pixels, *options)

    monkeypatch.setattr(kind, "encode", counting)
    command("score", "poor", "truth", "--size", size)
    of_two_folders = sum(counts)
    counts.clear()
    command("compare", *MODELS, *AGAINST, "--size", size)
    assert sum(counts) == 2 * of_two_folders > 0


def test_two_models_have_a_difference(outputs, command):
    result = command("compare", "poor", "truth", *AGAINST, "--json")
    assert result["difference"] == pytest.approx(result["mean_a"] - 1) and result["mean_b"] == 1
    assert result["p_value"] < 0.01 and result["interval"][1] < 0
    assert command("compare", "poor", "poor", *AGAINST, "--json")["p_value"] == 1
    one = command("compare", "poor/img0.png", "poor/img1.png", "--reference", "truth/img0.bmp")
    assert "over 1 image" in one and " to " not in one and "p =" not in one


def test_each_format(outputs, command):
    def lines(form):
        options = "--metrics", "psnr", "--format", form
        return command("compare", *MODELS, "truth", *AGAINST, *options).splitlines()

    assert lines("text")[4].split() == ["truth", "inf"]
    assert lines("markdown")[-1] == "| truth | **inf** |  |  |"
    assert lines("latex")[5].startswith(r"best\_x4 & ") and lines("latex")[-1] == r"\end{tabular}"
    row = next(csv.DictReader(lines("csv")))
    assert float(row["psnr_low"]) < float(row["psnr"]) < float(row["psnr_high"])
    assert (
        command("compare", "truth", *AGAINST, "--metrics", "psnr", "--json")["models"][0]["mean"]
        is None
    )


def test_a_model_may_be_a_manifest_of_pairs(outputs, command):
    rows = [(f"img{i}-out.png", f"../truth/img{i}.bmp") for i in reversed(range(8))]
    write_manifest("fair/pairs.csv", ["generated", "reference"], rows)
    results = [
        command("compare", "poor", fair, *AGAINST, "--names", "A", "B", "--json")
        for fair in ("fair", "fair/pairs.csv")
    ]
    assert results[0]["interval"] == results[1]["interval"]
    write_manifest("fair/pairs.csv", ["generated", "reference"], rows[1:])
    command("compare", "poor", "fair/pairs.csv", *AGAINST, fails="no image for 1 .*img7")
    command("compare", "poor", "fair/pairs.csv", fails="give --reference")


def test_an_image_that_is_skipped_is_skipped_for_all_models(outputs, command, reward):
    Path("poor/img7.png").write_bytes(b"")
    command("compare", *MODELS, *AGAINST, fails="img7.png")
    result = command("compare", *MODELS, *AGAINST, "--skip-unreadable", "--json")
    assert (result["count"], result["skipped"]) == (7, ["poor/img7.png"])
    expected = reward(outputs["fair"], outputs["truth"])[:7].mean().item()
    assert result["models"][2]["mean"] == pytest.approx(expected)


def test_pixel_metrics_need_equal_sizes(outputs, command):
    write_images("poor", {"img3.png": outputs["poor"][3, :90]})
    command("compare", "poor", *AGAINST, "--metrics", "ssim", fails="img3.png is 128×90.*128×96")
