"""Training physical scorers, and using them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cige_fast.cli import main
from cige_fast.integrations import trainers
from cige_fast.physical import ChanceWarning, Recipe, Scorer, augment, train
from cige_fast.physical.loop import fit
from cige_fast.physical.parts import paint
from tests import people

pytest.importorskip("sklearn")
SMALL = "--size", 32, "--json"
OLD = Path(__file__).parent / "data" / "v1"
ADAPTERS = trainers.ddpo, trainers.flow_grpo, trainers.rlcm, trainers.verl


@pytest.fixture(scope="module")
def easy(tmp_path_factory):
    """Pictures that a small model can tell apart: the implausible ones are dark."""
    folder = tmp_path_factory.mktemp("easy")
    rng = np.random.default_rng(0)
    rows = []
    for number in range(40):
        label = number % 2
        picture = people.picture(people.part_map(number // 4, None, rng, 40), rng)[:, 4:]
        Image.fromarray(picture if label else picture // 4).save(folder / f"{number:02}.png")
        row = {"image": f"{number:02}.png", "label": label, "group": number // 4}
        row |= {"hands": label, "people": 1}
        if number % 3:
            row["facing"] = ("left", "right")[label]
        rows.append(row)
    (folder / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture(scope="module")
def scorer(easy, small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorer")
    train(easy / "labels.jsonl", folder, Recipe(model=small_model("dinov2"), size=32))
    return folder


@pytest.mark.parametrize(
    "method, model, options",
    [
        ("image", "dinov2", ()),
        ("image", "resnet", ("--epochs", 6, "--learning-rate", 0.02, "--batch-size", 4)),
        ("clip", "clip", ("--epochs", 2, "--learning-rate", 1e-4, "--mixed-precision", "bf16")),
        ("parts", "vit", ("--epochs", 0)),
        ("image", "siglip", ()),
        ("clip", "clip", ("--epochs", 0)),
    ],
)
def test_every_method_trains_saves_loads_and_scores(
    easy, small_model, command, tmp_path, method, model, options
):
    source = shutil.copytree(small_model(model), tmp_path / "model")
    folder = tmp_path / "out"
    file = easy / "labels.jsonl"
    if method == "parts":
        mapping = {"Hair": "head", "Coat": "torso", "Arm": "Upper_Arms", "4": "lower leg"}
        (tmp_path / "parts.json").write_text(json.dumps(mapping))
        options += "--segmenter", small_model("segformer"), "--part-labels", tmp_path / "parts.json"
    state = torch.get_rng_state()
    chosen = "--method", method, "--model", source
    report = command("physical", "train", file, *chosen, "-o", folder, *options, *SMALL)
    shutil.rmtree(source)
    # A random segmenter's maps keep only a little of the brightness.
    assert report["test"]["auc"] > (0.8 if method == "parts" else 0.9)
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors"}
    if "--learning-rate" in options:
        assert report["split"] == {"train": 28, "validation": 4, "test": 8}
        unseen = command("physical", "eval", folder, file, "--unseen", "--json")
        assert {name: unseen[name] for name in report["test"]} == report["test"]
        assert not report["cross_validated"] and not report["informative"]  # from two groups
        assert set(report["best"]) == ({"encoder", "head"} if method == "clip" else {"encoder"})
    else:
        assert report["cross_validated"] and list(report["split"].values()) == [8] * 5
        assert report["informative"] and report["test"]["groups"] == 10
    scored = command("physical", "score", folder, easy, "--json")
    assert scored["count"] == 40 and 0 <= scored["scores"]["00"] < scored["scores"]["01"] <= 100
    if method == "clip":
        found = {name: [some["00"], some["01"]] for name, some in scored["attributes"].items()}
        assert found == {"facing": ["left", "right"], "hands": ["0", "1"]}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_of_a_model_of_images_and_texts_the_image_features_are_kept(
    easy, small_model, tmp_path, kind
):
    import transformers

    train(easy / "labels.jsonl", tmp_path, Recipe(model=small_model(kind), size=32))
    network = Scorer(tmp_path).network
    assert not [name for name in network.state_dict() if "text" in name]
    views = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    whole = transformers.AutoModel.from_pretrained(small_model(kind))
    expected = whole.vision_model(pixel_values=views / 127.5 - 1).pooler_output
    torch.testing.assert_close(network.embed(views), expected, atol=1e-5, rtol=0)


def test_a_scorer_that_knows_nothing_says_so_and_is_refused(easy, small_model, tmp_path, capsys):
    unrelated = np.random.default_rng(0).permutation(40) % 2
    rows = [f"{easy}/{i:02}.png,{label},{i // 4}" for i, label in enumerate(unrelated)]
    file = tmp_path / "labels.csv"
    file.write_text("\n".join(["image,label,group", *rows]))
    folder = tmp_path / "scorer"
    with pytest.warns(ChanceWarning, match="may know nothing"):
        report = train(file, folder, Recipe(model=small_model("dinov2"), size=32))
    assert not report["informative"]
    with pytest.warns(ChanceWarning, match="AUC on 40 held-out images"):
        scorer = Scorer(folder)
    allowed = Scorer(folder, allow_chance=True)
    for adapter in ADAPTERS:
        with pytest.raises(ValueError, match="allow_chance=True"):
            adapter(scorer)
        assert callable(adapter(allowed))
    model = "--model", small_model("dinov2"), "--size", 32
    for arguments in (
        ("train", file, "-o", tmp_path / "again", *model),
        ("score", folder, easy),
        ("eval", folder, file),
    ):
        capsys.readouterr()
        assert main(["physical", *map(str, arguments), "--device", "cpu"]) == 0
        assert capsys.readouterr().err.count("may know nothing") == 1


def test_a_scorer_of_the_last_release_opens_and_is_judged_by_its_test_part():
    with pytest.warns(ChanceWarning, match="AUC on 8 held-out images is 0.50"):
        scorer = Scorer(OLD / "scorer")
    assert scorer.signature == "physical:image|scorer:83d6458a8e6f"
    scores = scorer(np.load(OLD / "rl" / "photos.npz")["arr_0"])
    assert scores.tolist() == pytest.approx([16.688, 8.896, 19.448, 21.140], abs=0.01)


def test_models_that_cannot_serve_are_refused(easy, small_model, command, tmp_path):
    training = "physical", "train", easy / "labels.jsonl", "-o", tmp_path / "out", *SMALL
    command(*training, "--model", small_model("mae"), fails="is random")
    command(*training, "--model", small_model("vit"), "--method", "clip", fails="images and texts")


def test_all_bad_images_are_named(scorer, easy, small_model, command, tmp_path):
    source = shutil.copytree(easy, tmp_path / "images")
    for name in "03.png", "38.png":
        (source / name).write_bytes((source / name).read_bytes()[:100])
    file = source / "labels.jsonl"
    both = r"03\.png.*38\.png"
    options = "--model", small_model("dinov2"), "-o", tmp_path / "out", *SMALL
    command("physical", "train", file, *options, fails=both)
    command("physical", "eval", scorer, file, fails=both)
    command("physical", "score", scorer, source, fails=both)
    found = command("physical", "score", scorer, source, "--skip-unreadable", "--json")
    expected = command("physical", "score", scorer, easy, "--json")["scores"]
    del expected["03"], expected["38"]
    assert found["scores"] == pytest.approx(expected, abs=0.01) and len(found["skipped"]) == 2


def test_ready_made_maps_in_any_colours(small_model, command, tmp_path, easy):
    file = people.write(tmp_path / "maps", 20, range(5), size=32)
    options = "--method", "parts", "--model", small_model("vit"), "--epochs", 1, *SMALL
    command("physical", "train", file, "-o", tmp_path / "grey", *options)
    for path in file.parent.glob("*.png"):
        parts = torch.tensor(np.array(Image.open(path))).long()
        Image.fromarray(paint(parts[None])[0].permute(1, 2, 0).numpy()).save(
            path.with_suffix(".bmp")
        )
    file.write_text(file.read_text().replace(".png", ".bmp"))
    command("physical", "train", file, "-o", tmp_path / "painted", *options)
    grey = Scorer(tmp_path / "grey", allow_chance=True)
    painted = Scorer(tmp_path / "painted", allow_chance=True)
    assert grey([file.parent / "00003.png"]) == painted([file.parent / "00003.bmp"])
    with pytest.raises(ValueError, match="takes part maps"):
        grey([easy / "00.png"])
    pictures = easy / "labels.jsonl", "-o", tmp_path / "x"
    command("physical", "train", *pictures, *options, fails="pass a segmenter")


def test_it_serves_as_a_reward_and_in_eval(scorer, easy, command):
    paths = [easy / "00.png", easy / "01.png"]
    model = Scorer(scorer)
    scores = model(paths)
    images = (
        torch.from_numpy(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2) / 255
    )
    for found in (
        Scorer(scorer, value_range=(-1, 1))(2 * images - 1),
        trainers.ddpo(model, key="id")(images, ["", ""], [{}, {}])[0],
        trainers.flow_grpo(model)("cpu")(images, ["", ""], [{}, {}])[0],
        trainers.rlcm(model)(images, ["", ""]),
        pickle.loads(pickle.dumps(model))(images),
        [trainers.verl(model)("", image, None) for image in images],
    ):
        assert np.asarray(found) == pytest.approx(scores.numpy(), abs=1e-3)
    assert model(images[:0]).shape == (0,)
    with pytest.raises(ValueError, match="value_range"):
        model(255 * images)
    figure = command("eval", easy, "--physical", scorer, "--json")["metrics"]["physical"]
    assert figure["value"] == pytest.approx(
        command("physical", "score", scorer, easy, "--json")["mean"]
    )
    assert command("physical", "eval", scorer, easy / "labels.jsonl", "--json")["trained_on"] == 40


def test_no_untrained_or_altered_model_scores(scorer, small_model, easy, command, tmp_path):
    command("physical", "score", small_model("vit"), easy, fails="no trained scorer")
    shutil.copytree(scorer, tmp_path, dirs_exist_ok=True)
    (tmp_path / "encoder" / "model.safetensors").unlink()
    command("physical", "score", tmp_path, easy, fails="not those that its scorer was trained with")


@pytest.mark.parametrize(
    "rows, message",
    [
        ("00.png,1\n01.png,1", "only one class"),
        ("00.png,1\nlost.png,0\ngone.png,1", "line 3.*lost.png.*line 4.*gone.png"),
        ("00.png,1\n01.png,2", "label must be 1 or 0"),
        ("00.png,1\n01.png,", "label must be 1 or 0"),
        ("00.png,1\n./00.png,0", "labelled otherwise"),
        ("00.png,TRUE\n01.png,0.0\n02.png,1\n03.png,no", "at least 3 groups"),
    ],
)
def test_bad_labels(easy, command, tmp_path, rows, message):
    (easy / "bad.csv").write_text(f"image,label\n{rows}")
    command("physical", "train", easy / "bad.csv", "-o", tmp_path / "out", fails=message)
    assert not list(tmp_path.iterdir())


def test_augmenting_never_cuts_a_figure():
    corners = torch.zeros(200, 48, 48, dtype=torch.int64)
    corners[:, :6, :6], corners[:, :6, -6:], corners[:, -6:, :6], corners[:, -6:, -6:] = 1, 2, 3, 4
    moved = augment.moved(paint(corners), np.random.default_rng(0)).flatten(2)
    for one in moved:
        areas = one.unique(dim=1, return_counts=True)[1][1:]
        assert len(areas) == 4 and areas.min() > 0.6 * areas.max()
    assert len(moved.unique(dim=0)) > 60


def test_the_best_epoch_is_kept():
    module = torch.nn.Linear(1, 1, bias=False)
    module.weight.data.zero_()

    def loss(_):  # training pushes the weight up, and validation is best near 1
        return -module.weight.sum() if module.training else (module.weight.sum() - 1).abs()

    both = np.arange(2)
    options = {"validation": both, "epochs": 10, "batch_size": 2, "about": ""}
    best = fit(module, {module: 0.5}, loss, order=lambda: both, **options)
    assert 1 < best["epoch"] < 5 and best["validation_loss"] == pytest.approx(
        abs(module.weight.item() - 1)
    )
