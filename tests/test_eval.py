"""`cige eval` and `cige stats`."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from cige_fast.base import storage
from cige_fast.data import damage
from cige_fast.metrics import Statistics, alignment, backbones, frechet_distance, load_backbone
from tests import fidelity

transformers = pytest.importorskip("transformers")


@pytest.fixture
def sets(photos, tmp_path, monkeypatch):
    """Six generated and six real images."""
    monkeypatch.chdir(tmp_path)
    real = np.concatenate([photos[:, :64, :80], photos[:2, 100:164, 100:180]])
    both = {"generated": damage.noise(real, 0.3), "real": real}
    for name, images in both.items():
        (tmp_path / name).mkdir()
        for number, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / name / f"{number}.png")
    return both.values()


def values(result):
    return {name: figure["value"] for name, figure in result["metrics"].items()}


def test_inception_agrees_with_torch_fidelity_on_random_weights(sets, command, tmp_path):
    weights = fidelity.write_random_inception(tmp_path / "inception.pth")
    theirs = fidelity.load().calculate_metrics(
        input1=fidelity.Files("generated"), input2=fidelity.Files("real"), isc=True,
        isc_splits=3, prc=True, cuda=False,
        feature_extractor="inception-v3-compat", feature_extractor_weights_path=weights,
        samples_shuffle=True, verbose=False, cache=False, save_cpu_ram=True,
    )  # fmt: skip
    result = command("eval", "generated", "real", "--backbone", weights, "--json")
    ours = values(result)
    assert "other weights" in result["metrics"]["frechet_distance"]["by"] and "fid" not in ours
    excess = theirs["inception_score_mean"] - 1
    assert excess > 1e-4 and ours["classifier_score"] - 1 == pytest.approx(excess, rel=1e-2)
    assert (ours["precision"], ours["recall"]) == pytest.approx(
        (theirs["precision"], theirs["recall"])
    )
    network = fidelity.load().FeatureExtractorInceptionV3("inception", ["2048"], weights)
    features = [
        network(torch.from_numpy(images).permute(0, 3, 1, 2))[0].double() for images in sets
    ]
    # In the span of the features, where torch-fidelity's eigenvalues are quick and right.
    span = torch.linalg.qr(torch.cat(features).T)[0]
    fid = fidelity.load().metric_fid
    expected = fid.fid_statistics_to_metric(
        *(fid.fid_features_to_statistics(x @ span) for x in features), False
    )
    assert ours["frechet_distance"] == pytest.approx(
        expected["frechet_inception_distance"], rel=1e-4
    )


def test_only_the_published_weights_give_fid_and_is(sets, command, tmp_path, monkeypatch):
    url = fidelity.load().feature_extractor_inceptionv3.URL_INCEPTION_V3
    cached = tmp_path / "checkpoints" / url.rpartition("/")[2]
    cached.parent.mkdir()
    fidelity.write_random_inception(cached)
    assert cached.stem.endswith(backbones._STANDARD_WEIGHTS)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(backbones, "_STANDARD_WEIGHTS", storage.file_digest(cached)[:8])
    np.savez("published.npz", mu=np.zeros(2048, "f2"), sigma=np.eye(2048, dtype="f2"))
    figures = command("eval", "generated/[0-3].png", "published.npz", "--json")["metrics"]
    assert list(figures) == ["fid", "inception_score"] and figures["fid"]["by"] == "inception-v3"
    assert "unknown origin" in figures["fid"]["note"]


def test_statistics_of_unknown_origin_are_said_to_be(sets, command, small_model):
    options = "--backbone", small_model("dinov2"), "--backbone-size", 32
    command("stats", "real", "-o", "ours.npz", *options)
    Statistics.of(Statistics.load("ours.npz").features).save("theirs.npz")
    for name, is_said in ("real", False), ("ours.npz", False), ("theirs.npz", True):
        assert ("unknown origin" in command("eval", "generated", name, *options)) == is_said


def test_bad_images_of_both_sets_are_named_or_skipped(sets, command, small_model, tmp_path):
    backbone = "--backbone", small_model("dinov2"), "--backbone-size", 32
    arguments = "eval", "generated", "real", "--metrics", "fid,recall,psnr", *backbone, "--json"
    bad = tmp_path / "generated" / "4.png", tmp_path / "real" / "4.png"
    for path in bad:
        path.write_bytes(b"")
    command(*arguments, fails="real/4.png.*generated/4.png")
    skipping = command(*arguments, "--skip-unreadable")
    assert (skipping["count"], len(skipping["skipped"])) == (5, 2)
    for path in bad:
        path.unlink()
    assert values(skipping) == pytest.approx(values(command(*arguments)))


def test_a_sources_own_captions_serve(sets, command, small_model, tmp_path):
    rows = [json.dumps({"file_name": f"{i}.png", "text": f"{i} dogs"}) for i in range(6)]
    (tmp_path / "captions.jsonl").write_text("\n".join(rows))
    arguments = (
        "eval",
        "generated",
        "--metrics",
        "clipscore",
        "--clip",
        small_model("clip"),
        "--json",
    )
    expected = command(*arguments, "--captions", "captions.jsonl")
    (tmp_path / "captions.jsonl").rename(tmp_path / "generated" / "metadata.jsonl")
    assert command(*arguments) == expected


def test_a_pickle_that_runs_code_is_refused(tmp_path):
    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    fidelity.load()
    torch.save({"weight": Runs()}, tmp_path / "weights.pth")
    with pytest.raises(ValueError, match="does not hold Inception"):
        load_backbone(str(tmp_path / "weights.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["resnet", "vit", "dinov2"])
def test_another_backbone_is_named_and_its_statistics_can_be_stored(
    sets, command, small_model, kind
):
    options = "--backbone", small_model(kind), "--backbone-size", 48
    result = command("eval", "generated", "real", *options, "--json")
    names = {"frechet_distance", "precision", "recall"} | (
        {"classifier_score"} if kind != "dinov2" else set()
    )
    assert set(values(result)) == names and kind in result["metrics"]["recall"]["by"]
    backbone = load_backbone(small_model(kind), 48)
    singly = [torch.cat([backbone([image]).features for image in images]) for images in sets]
    assert values(result)["frechet_distance"] == pytest.approx(frechet_distance(*singly), rel=1e-3)
    command("stats", "real", "-o", "real.npz", *options)
    assert values(command("eval", "generated", "real.npz", *options, "--json")) == pytest.approx(
        values(result), rel=1e-5
    )
    command("eval", "generated", "real.npz", *options[:2], fails="at 48 px, and the backbone")


def test_a_batch_with_other_statistics_is_read_for_its_images(sets, command, small_model, reward):
    generated, real = sets
    np.savez("generated.npz", generated)
    np.savez("real.npz", real, mu=np.zeros(2048, "f2"), sigma=np.eye(2048, dtype="f2"))
    options = "--backbone", small_model("dinov2"), "--metrics", "fid,recall,cige", "--json"
    found = command("eval", "generated.npz", "real.npz", *options)
    assert values(found) == values(command("eval", "generated", "real", *options))


def test_two_processes_give_the_result_of_one(sets, command, torchrun, small_model, tmp_path):
    (tmp_path / "real" / "5.png").write_bytes(b"")
    arguments = ["eval", "generated", "real", "--metrics", "cige,ssim,fid", "--skip-unreadable"]
    arguments += ["--backbone", small_model("dinov2"), "--json", "--device", "cpu"]
    shared = json.loads(torchrun("-m", "cige_fast", *arguments).stdout)
    alone = command(*arguments)
    distances = [result["metrics"].pop("frechet_distance")["value"] for result in (shared, alone)]
    assert shared == alone and distances[0] == pytest.approx(distances[1], rel=1e-4)


def test_every_metric_in_one_pass(sets, command, small_model, decodes, reward, tmp_path):
    captions = (
        ["two dogs behind a cat"] * 3 + ["a dog above it"] * 3 + [f"other {i}" for i in range(99)]
    )
    rows = (json.dumps({"image": f"{i}.jpg", "caption": text}) for i, text in enumerate(captions))
    (tmp_path / "captions.jsonl").write_text("\n".join(rows))
    metrics = "fid,cige,psnr,ssim,clipscore,r-precision,position,soa,counting"
    arguments = ["generated", "real", "--captions", "captions.jsonl", "--metrics", metrics]
    for option, kind in ("--backbone", "resnet"), ("--clip", "clip"), ("--detector", "detr"):
        arguments += [option, small_model(kind)]
    result = command("eval", *arguments, "--json")
    found = values(result)
    means = {name: figure for name, figure in result["metrics"].items() if "interval" in figure}
    assert found.keys() - means.keys() == {"frechet_distance", "positional_alignment", "soa_c"}
    for name in "cige", "psnr", "ssim":
        assert means[name]["interval"][0] < found[name] < means[name]["interval"][1]
    assert means["soa_i"]["interval"] == [0, 100]  # as the six images have only two prompts
    assert len(decodes) == len(set(decodes)) == 12
    assert found["cige"] == pytest.approx(reward(*sets).mean().item())
    assert (found["soa_i"], found["soa_c"], found["counting_alignment"]) == pytest.approx(
        (200 / 3, 50, 1.5)
    )
    model = transformers.CLIPModel.from_pretrained(small_model("clip"))
    processor = transformers.AutoProcessor.from_pretrained(small_model("clip"))
    inputs = processor(
        text=captions[:6], images=list(next(iter(sets))), padding=True, return_tensors="pt"
    )
    cosines = model(**inputs).logits_per_image.diagonal() / model.logit_scale.exp()
    assert found["clipscore"] == pytest.approx(100 * cosines.clamp_min(0).mean().item(), abs=1e-3)
    clip = alignment.Clip(small_model("clip"), torch.device("cpu"))
    torch.testing.assert_close((clip(next(iter(sets))) * clip.texts(captions[:6])).sum(1), cosines)


def test_ranking_and_preference_on_known_embeddings(small_model):
    clip = alignment.Clip(small_model("clip"), torch.device("cpu"))
    pool = [f"thing {number} above" for number in range(130)]
    captions, images = [[text] for text in pool[:4]], clip.texts(pool[:4])
    signs = torch.tensor([[1], [1], [1], [-1]])
    assert alignment.r_precision(clip, images * signs, captions, pool, 0).tolist() == [100] * 3 + [
        0
    ]
    assert alignment.clip_scores(clip, images, captions).tolist() == pytest.approx([100] * 4)
    with pytest.raises(ValueError, match="there are 98"):
        alignment.r_precision(clip, images, captions, pool[:99], 0)
    gap = clip.texts(["a above b", "a left b"]) - clip.texts(["a below b", "a right b"])
    towards = (
        gap / gap.square().sum(1, keepdim=True) / clip.scale
    )  # a difference of 1 in the logits
    images = torch.logit(torch.tensor([[0.61], [0.59], [0.9]])) * towards[[0, 0, 1]]
    shares = alignment.positional_alignment(
        clip, images, [["a above b"], ["a above b"], ["a left b"]]
    )
    assert shares == {"above": 50, "left": 100}


def test_mistakes_are_named(sets, command, small_model, tmp_path):
    np.savez("published.npz", mu=np.zeros(2048, "f2"), sigma=np.eye(2048, dtype="f2"))
    (tmp_path / "list.csv").write_text("image,caption\ngenerated/0.png,a horse\n")
    for arguments, message in (
        (("generated/0.png", "real"), "has 1 image,"),
        (("generated",), "give a reference"),
        (("generated", "--metrics", "fid"), "needs a reference"),
        (("generated", "--metrics", "kid"), "not among"),
        (("generated", "--metrics", "is"), "needs a classifier"),
        (("generated", "--metrics", "soa"), "need captions"),
        (("generated", "published.npz"), "are of inception-v3"),
        (("generated", "--captions", "list.csv"), "nothing of the image generated/1.png"),
        (("list.csv", "--metrics", "position"), "position word"),
        (("list.csv", "--metrics", "soa", "--detector", small_model("detr")), "horse"),
        (("list.csv", "--metrics", "clipscore", "--clip", small_model("dinov2")), "such as CLIP"),
    ):
        command("eval", *arguments, "--backbone", small_model("dinov2"), fails=message)
    command("stats", "real", "-o", "published.npz", fails="not a file from `cige stats`")
