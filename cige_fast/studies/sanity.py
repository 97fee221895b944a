"""Whether scores are low where anyone sees a difference, and high where hardly anyone does."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cige_fast.data import damage
from cige_fast.data.sources import Item
from cige_fast.metrics.features import check_count
from cige_fast.reward import Reward
from cige_fast.studies.common import (
    DISTURBANCES,
    GRADED,
    SIDE,
    Results,
    Table,
    disturbed,
    squares,
    token_scores,
)

WHITE = 255
OFF_WHITE = 240
DIM = 0.1  # of the brightness
SHAPES = {"cut-out": True, "square": False}  # of an object on a backdrop: whether it is cut out
SHIFTS = {
    f"{pixels} px {direction}": (pixels * right, pixels * down)
    for direction, right, down in [("right", 1, 0), ("down", 0, 1), ("diagonally", 1, 1)]
    for pixels in range(1, 9)
}

Relation = Literal["at most", "at least", "above"]
_HOLDS = {"at most": operator.le, "at least": operator.ge, "above": operator.gt}


class Check(NamedTuple):
    """A row of the table, with the bound that the default tokenizer is held to."""

    title: str
    relation: Relation
    bound: float


CHECKS = {
    "unrelated": Check("unrelated photos", "at most", 0.15),
    "unrelated_bars": Check("unrelated, both with bars", "at most", 0.25),
    "unrelated_backdrop": Check("unrelated, both on white", "at most", 0.25),
    "unrelated_dim": Check("unrelated, both at a tenth of their brightness", "at most", 0.4),
    "blank": Check("a blank backdrop against an object on it", "at most", 0.2),
    "blur": Check("blur, σ = 4", "at most", 0.35),
    "blur_highest": Check("blur, σ = 4: the highest score", "at most", 0.9),
    "channels": Check("colour channels rotated", "at most", 0.7),
    "dim": Check("a tenth of the brightness", "at most", 0.7),
    "backdrop": Check("the same object, its backdrop 240 against 255", "at least", 0.9),
    "brighter": Check("15 grey levels brighter", "at least", 0.85),
    "shift": Check("shifted by up to 8 px", "at least", 0.8),
    "crop": Check("1% cropped from each edge", "at least", 0.8),
    "jpeg": Check("JPEG 90", "at least", 0.95),
    "jpeg_lead": Check("JPEG 20 minus a 4× nearest-neighbour enlargement", "above", 0),
    "noise_falls": Check("share of steps that fall: noise", "at least", 0.95),
    "blur_falls": Check("share of steps that fall: blur", "at least", 0.95),
    "salt_falls": Check("share of steps that fall: salt and pepper", "at least", 0.95),
}

# A check or an ingredient of one, and which of its cases this is; "" where it has only one.
_Case = tuple[str, str]


def measure(photos: Sequence[Item], reward: Reward, *, seed: int = 0) -> Results:
    """Each of CHECKS on these photos. One that has several cases counts by the worst of them."""
    check_count(len(photos), "the set of photos")
    scores = _scores(photos, reward, np.random.default_rng(seed))

    cases: dict[str, dict[str, float]] = defaultdict(dict)
    for (check, case), values in scores.items():
        cases[check][case] = float(values.mean())
    strongest_blur = scores["Gaussian blur", "4"]
    cases["blur"][""] = float(strongest_blur.mean())
    cases["blur_highest"][""] = float(strongest_blur.max())
    cases["jpeg_lead"][""] = cases["rough_jpeg"][""] - cases["pixelated"][""]
    for check, name in zip(("noise_falls", "blur_falls", "salt_falls"), GRADED, strict=True):
        steps = [scores[name, str(level)] for level in DISTURBANCES[name].levels]
        falls = np.diff([scores["unchanged", ""], *steps], axis=0) < 0
        cases[check][""] = float(falls.mean())
    return {"count": len(photos), "checks": {key: _verdict(key, cases[key]) for key in CHECKS}}


def _scores(
    photos: Sequence[Item], reward: Reward, rng: np.random.Generator
) -> dict[_Case, np.ndarray]:
    """Every photo's score in every case. Each version of a photo is encoded once."""
    # Neighbours in a folder may be related.
    shuffled = [photos[place] for place in rng.permutation(len(photos))]
    blank = reward.tokenize(np.full((1, SIDE, SIDE, 3), WHITE, np.uint8))
    batches: dict[_Case, list[np.ndarray]] = defaultdict(list)
    unrelated: dict[_Case, list[Tensor]] = defaultdict(list)
    for batch in squares(shuffled, "checking"):
        clean = reward.tokenize(batch)
        dim = reward.tokenize(damage.brightness(batch, factor=DIM))
        unrelated["unrelated", ""].append(clean)
        unrelated["unrelated_dim", ""].append(dim)
        unrelated["unrelated_bars", ""].append(reward.tokenize(damage.letterbox(batch)))
        batches["unchanged", ""].append(token_scores(reward, clean, clean))
        batches["dim", ""].append(token_scores(reward, dim, clean))
        for case, copies in _copies(batch, rng):
            batches[case].append(token_scores(reward, reward.tokenize(copies), clean))
        for shape, cut_out in SHAPES.items():
            on_white = reward.tokenize(damage.on_backdrop(batch, WHITE, cut_out=cut_out))
            on_grey = reward.tokenize(damage.on_backdrop(batch, OFF_WHITE, cut_out=cut_out))
            blanks = blank.repeat(len(batch), 1, 1)
            unrelated["unrelated_backdrop", shape].append(on_white)
            batches["backdrop", shape].append(token_scores(reward, on_grey, on_white))
            batches["blank", shape].append(token_scores(reward, blanks, on_white))
    scores = {case: np.concatenate(parts) for case, parts in batches.items()}
    for case, grids in unrelated.items():
        tokens = torch.cat(grids)
        scores[case] = token_scores(reward, tokens, tokens.roll(1, dims=0))
    return scores


def _copies(photos: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[_Case, np.ndarray]]:
    """The versions that are scored against the photos themselves, and against nothing else."""
    yield ("channels", ""), np.roll(photos, 1, axis=3)
    yield ("brighter", ""), damage.brightness(photos, offset=15)
    yield ("crop", ""), damage.crop(photos, 0.01)
    yield ("jpeg", ""), damage.jpeg(photos, 90)
    yield ("rough_jpeg", ""), damage.jpeg(photos, 20)
    yield ("pixelated", ""), damage.pixelate(photos, 4)
    for case, (right, down) in SHIFTS.items():
        yield ("shift", case), damage.shift(photos, right, down)
    for name in GRADED:
        levels = DISTURBANCES[name].levels
        for level, copies in zip(levels, disturbed(photos, name, rng), strict=True):
            yield (name, str(level)), copies


def _verdict(key: str, cases: dict[str, float]) -> Results:
    title, relation, bound = CHECKS[key]
    worst_of = max if relation == "at most" else min
    worst = worst_of(cases, key=cases.__getitem__)
    verdict = {
        "title": title,
        "value": cases[worst],
        "relation": relation,
        "bound": bound,
        "met": _HOLDS[relation](cases[worst], bound),
    }
    if len(cases) > 1:
        verdict |= {"worst_case": worst, "cases": cases}
    return verdict


def table(results: Results) -> Table:
    """What `measure` found, with a row for each check."""
    rows = [
        [
            check["title"],
            f"{check['value']:.3f}",
            f"{check['relation']} {check['bound']:g}",
            "yes" if check["met"] else "no",
            check.get("worst_case"),
        ]
        for check in results["checks"].values()
    ]
    return Table(["check", "value", "wanted", "met", "worst case"], rows)
