"""`cige study people`: reading judgements, the three statistics, and their intervals."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cige_fast as cige
from cige_fast.data import damage
from cige_fast.studies import judgements, people
from cige_fast.studies.judgements import JudgedSet, read_sets

stats = pytest.importorskip("scipy.stats")

SIGMAS = 0, 1, 3
SCENES = 6


def name(scene, level):
    return f"../images/{scene}-{level}.png"


def write_set(folder, file, lines, **options):
    folder.mkdir(exist_ok=True)
    (folder / file).write_text("\n".join(lines) + "\n", **options)
    return folder


@pytest.fixture
def versions(photos, tmp_path):
    """[level, scene] small pictures at three levels of blur, which are also files."""
    scenes = np.concatenate([photos[:, 64:128, 64:128], photos[:2, 150:214, 100:164]])
    blurred = np.stack([damage.blur(scenes, sigma) for sigma in SIGMAS])
    (tmp_path / "images").mkdir()
    for level, scene in np.ndindex(len(SIGMAS), SCENES):
        Image.fromarray(blurred[level, scene]).save(tmp_path / f"images/{scene}-{level}.png")
    return blurred


@pytest.fixture
def ratings(versions, tmp_path):
    """Writes a set of each form beside the images, and gives the [scene, level] ratings."""
    rated = np.random.default_rng(0).normal(size=(SCENES, 2)) - [0, 1]
    pairs = ["reference,generated,human"]
    triplets = ["reference,a,b,share_a"]
    labels = ["image,subject"]
    for scene, share in enumerate([1, 0.8, 0.6, 0.5, 0.2, 1]):
        clean, mild, strong = (name(scene, level) for level in range(3))
        pairs += [f"{clean},{mild},{rated[scene, 0]}", f"{clean},{strong},{rated[scene, 1]}"]
        triplets.append(f"{clean},{clean},{strong},{share}")
        labels += [f"{clean},scene {scene}", f"{strong},scene {scene}"]
    write_set(tmp_path / "rated", "pairs.csv", pairs)
    write_set(tmp_path / "chosen", "triplets.csv", triplets)
    write_set(tmp_path / "named", "labels.csv", labels)
    return rated


def test_the_command_gives_each_forms_statistic(versions, ratings, tmp_path, command):
    result = command("study", "people", tmp_path, tmp_path / "rated", "--size", 64, "--json")
    reward = cige.Reward(size=64)
    found = {name: one["agreement"] for name, one in result["sets"].items()}

    scores = np.stack([reward(versions[level], versions[0]) for level in (1, 2)], axis=1)
    labelled = np.concatenate([versions[0], versions[2]])
    first, second = np.triu_indices(len(labelled), 1)
    between = reward(labelled[first], labelled[second]).numpy()
    same = second - first == SCENES
    wins = stats.mannwhitneyu(between[same], between[~same]).statistic
    assert found == pytest.approx(
        {
            "chosen": 4.5 / 6,  # four majorities for the unchanged copy, and a tie
            "named": wins / same.sum() / (~same).sum(),
            "rated": stats.spearmanr(scores.ravel(), ratings.ravel()).statistic,
        }
    )
    assert result["mean"]["agreement"] == pytest.approx(np.mean(list(found.values())))
    assert [one["clusters"] for one in result["sets"].values()] == [SCENES] * 3
    assert result["signature"] == reward.signature
    low, high = result["sets"]["rated"]["interval"]
    assert f"{low:.3f} to {high:.3f}" in command("study", "people", tmp_path, "--size", 64)


def test_each_image_is_encoded_once(ratings, tmp_path, monkeypatch):
    reward = cige.Reward(size=64)
    tokenize = reward.tokenize
    seen = []
    monkeypatch.setattr(
        reward, "tokenize", lambda batch: seen.append(len(batch)) or tokenize(batch)
    )
    people.measure(read_sets([tmp_path / "named"]), people.cige_similarity(reward))
    assert sum(seen) == 2 * SCENES


def test_native_size_scores_the_files(versions, ratings, tmp_path, command):
    result = command("study", "people", tmp_path / "rated", "--size", "native", "--json")
    reward = cige.Reward(size="native")
    scores = np.stack([reward(versions[level], versions[0]) for level in (1, 2)], axis=1)
    expected = stats.spearmanr(scores.ravel(), ratings.ravel()).statistic
    assert result["mean"]["agreement"] == pytest.approx(expected)


def test_unreadable_images_are_all_named_or_left_out(ratings, tmp_path, command):
    for file in "1-2.png", "4-0.png":
        (tmp_path / "images" / file).write_text("not an image")
    arguments = "study", "people", tmp_path / "rated", "--size", 64
    command(*arguments, fails=r"1-2\.png.*4-0\.png")
    result = command(*arguments, "--skip-unreadable", "--json")
    assert len(result["skipped"]) == 2

    lines = (tmp_path / "rated/pairs.csv").read_text().splitlines()
    kept = [line for line in lines if "1-2.png" not in line and "4-0.png" not in line]
    write_set(tmp_path / "rated", "pairs.csv", kept)
    assert result["sets"] == command(*arguments, "--json")["sets"]


def test_a_file_from_a_spreadsheet_reads_as_the_clean_one(ratings, tmp_path):
    [clean] = read_sets([tmp_path / "rated"])
    header, *rows = (tmp_path / "rated/pairs.csv").read_text().splitlines()
    rows[0] = rows[0].replace("../images", "../rated/../images")
    lines = [line.replace(",", "; ").replace("/", "\\") for line in (header.title(), *rows, "")]
    folder = write_set(tmp_path / "saved", "Pairs.CSV", lines, encoding="utf-16", newline="\r\n")
    [saved] = read_sets([folder])
    assert saved.images == clean.images
    assert np.array_equal(saved.pairs, clean.pairs)
    assert np.array_equal(saved.human, clean.human)


A, B, C = name(0, 0), name(1, 0), name(2, 0)


@pytest.mark.parametrize(
    ("file", "lines", "message"),
    [
        ("pairs.csv", ["reference;generated;human", f"{A};{B};4,5"], "line 2: human.*'4,5'"),
        ("pairs.csv", ["reference,generated,human", f"{A},{B},nan"], "must be a number"),
        ("pairs.csv", ["reference,generated,human", f"{A},{B},1", f"{A},{C},1"], "different"),
        ("pairs.csv", ["reference,generated", f"{A},{B}"], "human"),
        ("pairs.csv", ["reference,generated,human", f"{A},gone.png,1"], "line 2.*gone.png"),
        ("triplets.csv", ["reference,a,b,share_a", f"{A},{B},{C},80"], "between 0 and 1"),
        ("triplets.csv", ["reference,a,b,share_a"], "no judgements"),
        ("labels.csv", ["image,subject", f"{A},Dog", f"{B},dog"], "only in case"),
        ("labels.csv", ["image,subject", f"{A},dog", f"{A},cat"], "already has"),
        ("labels.csv", ["image,subject", f"{A},dog", f"{B},cat"], "two images of one"),
        ("notes.csv", ["image,subject"], "no pairs.csv"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, file, lines, message):
    (tmp_path / "images").mkdir()
    folder = write_set(tmp_path / "set", file, lines)
    for image in A, B, C:
        (folder / image).touch()
    with pytest.raises((ValueError, OSError), match=message):
        read_sets([folder])


def test_labels_have_a_limit(ratings, tmp_path, monkeypatch):
    monkeypatch.setattr(judgements, "MOST_LABELLED", 11)
    with pytest.raises(ValueError, match="12 images.*limit is 11"):
        read_sets([tmp_path / "named"])


def test_an_image_shared_among_references_is_a_cluster_of_its_own(versions, tmp_path):
    own = name(0, 1)
    lines = ["reference,generated,human", f"{A},{own},1", f"{A},{C},2", f"{B},{C},3"]
    [judged] = read_sets([write_set(tmp_path / "set", "pairs.csv", lines)])
    assert judged.clusters.tolist() == [0, 0, 1, 2]


def rated_set(ratings):
    """A set of [references, copies] ratings, whose images are never read."""
    references, copies = ratings.shape
    owners = np.repeat(np.arange(references), copies)
    return JudgedSet(
        name="set",
        form="pairs",
        images=[Path(f"{number}.png") for number in range(references + ratings.size)],
        pairs=np.stack([references + np.arange(ratings.size), owners], axis=1)[:, None],
        human=ratings.ravel(),
        clusters=np.concatenate([np.arange(references), owners]),
    )


def test_intervals_cover_when_the_rows_of_a_reference_move_together():
    """An interval that took the rows for independent would cover about half of the time."""
    rng = np.random.default_rng(0)
    correlation = 0.6
    truth = 6 / np.pi * np.arcsin(correlation / 2)

    def draw():
        return 0.9**0.5 * rng.normal(size=(20, 1)) + 0.1**0.5 * rng.normal(size=(20, 10))

    intervals = []
    for _ in range(100):
        scores = draw()
        judged = rated_set(correlation * scores + (1 - correlation**2) ** 0.5 * draw())
        result = people.measure([judged], lambda *_, scores=scores: scores.ravel())
        intervals.append(result["sets"]["set"]["interval"])
    low, high = np.transpose(intervals)
    assert ((low < truth) & (truth < high)).mean() >= 0.9
    assert (high - low).mean() < 0.8


def test_scores_that_say_nothing_and_sets_too_small_for_an_interval(ratings, tmp_path):
    sets = read_sets([tmp_path])
    result = people.measure(sets, lambda _, pairs: np.ones(len(pairs)))
    assert [one["agreement"] for one in result["sets"].values()] == [0.5, 0.5, 0]
    with pytest.raises(ValueError, match=r"0-0\.png is NaN"):
        people.measure(sets, lambda _, pairs: np.full(len(pairs), np.nan))

    few = rated_set(np.random.default_rng(0).normal(size=(4, 10)))
    result = people.measure([few], lambda _, pairs: pairs[:, 0])
    assert result["mean"]["interval"] is None
    assert "5 or more" in people.table(result).notes[0]
