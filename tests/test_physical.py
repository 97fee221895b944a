import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cige_fast.integrations import trainers
from cige_fast.physical import Recipe, Scorer, augment, labels, train
from cige_fast.physical.loop import fit
from cige_fast.physical.parts import paint
from cige_fast.physical.scorer import assess
from tests import people

pytest.importorskip("sklearn")
SMALL = "--size", 32, "--json"


@pytest.fixture(scope="module")
def easy(tmp_path_factory):
    """Pictures that a small model can tell apart: the implausible ones are dark."""
    folder, rng, rows = tmp_path_factory.mktemp("easy"), np.random.default_rng(0), []
    for number in range(40):
        label = number % 2
        picture = people.picture(people.part_map(number // 4, None, rng, 40), rng)[:, 4:]
        Image.fromarray(picture if label else picture // 4).save(folder / f"{number:02}.png")
        row = {"image": f"{number:02}.png", "label": label, "group": number // 4}
        rows.append(
            row
            | {"hands": label, "people": 1}
            | ({"facing": ("left", "right")[label]} if number % 3 else {})
        )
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
    ],
)
def test_every_method_trains_saves_loads_and_scores(
    easy, small_model, command, tmp_path, method, model, options
):
    source, folder, file = (
        shutil.copytree(small_model(model), tmp_path / "model"),
        tmp_path / "out",
        easy / "labels.jsonl",
    )
    if method == "parts":
        mapping = {"Hair": "head", "Coat": "torso", "Arm": "Upper_Arms", "4": "lower leg"}
        (tmp_path / "parts.json").write_text(json.dumps(mapping))
        options += "--segmenter", small_model("segformer"), "--part-labels", tmp_path / "parts.json"
    report = command(
        "physical",
        "train",
        file,
        "--method",
        method,
        "--model",
        source,
        "-o",
        folder,
        *options,
        *SMALL,
    )
    shutil.rmtree(source)
    assert (
        report["split"] == {"train": 28, "validation": 4, "test": 8} and report["test"]["auc"] > 0.9
    )
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors"}
    unseen = command("physical", "eval", folder, file, "--unseen", "--json")
    assert {name: unseen[name] for name in report["test"]} == report["test"]
    scored = command("physical", "score", folder, easy, "--json")
    assert scored["count"] == 40 and 0 <= scored["scores"]["00"] < scored["scores"]["01"] <= 100
    if method == "clip":
        assert set(report["best"]) == {"encoder", "head"}
        assert {name: [some["00"], some["01"]] for name, some in scored["attributes"].items()} == {
            "facing": ["left", "right"], "hands": ["0", "1"],
        }  # fmt: skip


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
    grey, painted = Scorer(tmp_path / "grey"), Scorer(tmp_path / "painted")
    assert grey([file.parent / "00003.png"]) == painted([file.parent / "00003.bmp"])
    with pytest.raises(ValueError, match="takes part maps"):
        grey([easy / "00.png"])
    command(
        "physical",
        "train",
        easy / "labels.jsonl",
        "-o",
        tmp_path / "x",
        *options,
        fails="pass a segmenter",
    )


def test_it_serves_as_a_reward_and_in_eval(scorer, easy, command):
    paths, model = [easy / "00.png", easy / "01.png"], Scorer(scorer)
    scores = model(paths)
    images = (
        torch.from_numpy(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2) / 255
    )
    for found in (
        Scorer(scorer, value_range=(-1, 1))(2 * images - 1),
        trainers.ddpo(model, key="id")(images, ["", ""], [{}, {}])[0],
        trainers.flow_grpo(model)("cpu")(images, ["", ""], [{}, {}])[0],
        trainers.rlcm(model)(images, ["", ""]),
        trainers.trl(model)(prompts=["", ""], images=images),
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
    assert command("physical", "eval", scorer, easy / "labels.jsonl", "--json")["trained_on"] == 32


def test_no_untrained_or_altered_model_scores(scorer, small_model, easy, command, tmp_path):
    command("physical", "score", small_model("vit"), easy, fails="no trained scorer")
    shutil.copytree(scorer, tmp_path, dirs_exist_ok=True)
    (tmp_path / "encoder" / "model.safetensors").unlink()
    command("physical", "score", tmp_path, easy, fails="not those that its scorer was trained with")


@pytest.mark.parametrize(
    "rows, message",
    [
        ("00.png,1\n01.png,1", "only one class"),
        ("00.png,1\nlost.png,0", "line 3: no such file.*lost.png"),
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


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9), min_size=3, max_size=30), st.integers(0, 99))
def test_a_group_and_copies_of_a_file_stay_on_one_side(sizes, seed):
    examples = [
        labels.Example(None, number % 2, str(group), {}, 100 * group + number)
        for group, size in enumerate(sizes)
        for number in range(2 * size)
    ]
    examples.append(labels.Example(None, 0, None, {}, 0))
    parts = labels.split(examples, seed).values()
    assert sorted(np.concatenate(list(parts))) == list(range(len(examples)))
    assert sum(len({examples[i].digest // 100 for i in part}) for part in parts) == len(sizes)
    assert all({examples[i].label for i in part} == {0, 1} for part in parts)


def test_augmenting_never_cuts_a_figure():
    torch.manual_seed(0)
    corners = torch.zeros(200, 48, 48, dtype=torch.int64)
    corners[:, :6, :6], corners[:, :6, -6:], corners[:, -6:, :6], corners[:, -6:, -6:] = 1, 2, 3, 4
    moved = augment.moved(paint(corners)).flatten(2)
    for one in moved:
        areas = one.unique(dim=1, return_counts=True)[1][1:]
        assert len(areas) == 4 and areas.min() > 0.6 * areas.max()
    assert len(moved.unique(dim=0)) > 60


def test_the_best_epoch_is_kept():
    module = torch.nn.Linear(1, 1, bias=False)
    module.weight.data.zero_()

    def loss(_):  # training pushes the weight up, and validation is best near 1
        return -module.weight.sum() if module.training else (module.weight.sum() - 1).abs()

    best = fit(module, {module: 0.5}, loss, lambda: np.arange(2), np.arange(2), 10, 2, "")
    assert 1 < best["epoch"] < 5 and best["validation_loss"] == pytest.approx(
        abs(module.weight.item() - 1)
    )


def test_the_figures():
    found = assess([1, 1, 1, 0, 0], torch.tensor([90.0, 60, 40, 55, 10]))
    assert (found["accuracy"], found["auc"]) == pytest.approx((0.6, 5 / 6))
    assert found["classes"]["implausible"] == {
        "precision": 0.5,
        "recall": 0.5,
        "f1": 0.5,
        "count": 2,
    }
    baseline = found["majority_baseline"]
    assert (baseline["accuracy"], baseline["auc"], baseline["classes"]["plausible"]["recall"]) == (
        0.6,
        0.5,
        1,
    )
