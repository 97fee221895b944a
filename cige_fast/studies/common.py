"""What the studies share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cige_fast.data import damage
from cige_fast.data.batches import in_runs, one_pass, prefetched
from cige_fast.data.files import read_any
from cige_fast.data.sources import Item, Pair
from cige_fast.metrics import Statistics, inception_score
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.inception_score import SPLITS
from cige_fast.report.tables import Row
from cige_fast.reward import Reward

SIDE = 256  # the paper's levels are in pixels of an image of this size
Results = dict[str, Any]  # what a study found, as `--json` prints it
_PAIRS_AT_ONCE = 1024


class Table(NamedTuple):
    """A study's results for people to read, with any lines that follow the rows."""

    header: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()


class Disturbance(NamedTuple):
    """One of the paper's kinds of damage, with its levels from the mildest on."""

    apply: Callable[[np.ndarray, float, int], np.ndarray]  # to photos, at a level, with a seed
    levels: tuple[float, ...]


DISTURBANCES = {
    "Gaussian noise": Disturbance(damage.noise, (0.25, 0.5, 0.75)),
    "Gaussian blur": Disturbance(lambda photos, sigma, _: damage.blur(photos, sigma), (1, 2, 4)),
    "black rectangles": Disturbance(damage.rectangles, (0.25, 0.5, 0.75)),
    "swirl": Disturbance(lambda photos, strength, _: damage.swirl(photos, strength), (1, 2, 4)),
    "salt and pepper": Disturbance(damage.salt_and_pepper, (0.1, 0.2, 0.3)),
}
# Under these, every single image should score lower at every level.
GRADED = "Gaussian noise", "Gaussian blur", "salt and pepper"


def disturbed(photos: np.ndarray, name: str, rng: np.random.Generator) -> list[np.ndarray]:
    """The photos at each level of a disturbance. One seed makes each level add to the last."""
    seed = int(rng.integers(2**62))
    disturbance = DISTURBANCES[name]
    return [disturbance.apply(photos, level, seed) for level in disturbance.levels]


def squares(images: Sequence[Item], about: str) -> Iterator[np.ndarray]:
    """Batches of uint8 [SIDE, SIDE, 3] images, under a progress bar that says `about`."""

    def read(image: Item) -> np.ndarray:
        return np.asarray(Image.fromarray(read_any(image)).resize((SIDE, SIDE)))

    with tqdm(total=len(images), desc=about, unit="image", disable=None) as bar:
        for batch in prefetched(read, in_runs(images)):
            yield np.stack(batch)
            bar.update(len(batch))


def token_scores(reward: Reward, generated: Tensor, reference: Tensor) -> np.ndarray:
    """The float64 scores of pairs of token grids."""
    return reward.score_tokens(generated, reference).double().numpy(force=True)


def chosen_scores(
    reward: Reward, generated: Tensor, reference: Tensor, pairs: np.ndarray
) -> np.ndarray:
    """`token_scores` of [P, 2] pairs, each a place in `generated` and a place in `reference`."""
    scores = np.empty(len(pairs))
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        run = slice(start, start + _PAIRS_AT_ONCE)
        scores[run] = token_scores(reward, generated[pairs[run, 0]], reference[pairs[run, 1]])
    return scores


class Encoded(NamedTuple):
    """A set of images as tokens, and as a backbone's outputs if there is a backbone."""

    tokens: Tensor
    outputs: Outputs | None

    @classmethod
    def of(
        cls, batch: Sequence[np.ndarray], reward: Reward, backbone: Backbone | None
    ) -> "Encoded":
        """Encodes one batch of decoded images."""
        return cls(reward.tokenize(batch), backbone(batch) if backbone else None)

    @classmethod
    def read(
        cls, images: Sequence[Item], reward: Reward, backbone: Backbone | None, about: str
    ) -> "Encoded":
        """Reads and encodes any number of images, under a progress bar that says `about`."""
        readers = {"encoded": lambda batch: cls.of(batch, reward, backbone)}
        return cls.join(one_pass(images, readers, about)["encoded"])

    @classmethod
    def join(cls, parts: Sequence["Encoded"]) -> "Encoded":
        """The parts, one after the other."""
        tokens = torch.cat([part.tokens for part in parts])
        outputs = [part.outputs for part in parts if part.outputs]
        return cls(tokens, Outputs.join(outputs) if outputs else None)


def reference_places(pairs: Sequence[Pair]) -> dict[Item, int]:
    """The distinct references of these pairs, each with its place among them."""
    distinct = dict.fromkeys(reference for pair in pairs for reference in pair.references)
    return {reference: place for place, reference in enumerate(distinct)}


def pair_scores(
    reward: Reward,
    pairs: Sequence[Pair],
    generated: Tensor,
    references: Tensor,
    places: Mapping[Item, int],
) -> np.ndarray:
    """Each pair's mean score over its references, whose tokens lie at `places` in `references`."""
    chosen = np.array(
        [
            (row, places[reference])
            for row, pair in enumerate(pairs)
            for reference in pair.references
        ]
    )
    scores = chosen_scores(reward, generated, references, chosen)
    return np.bincount(chosen[:, 0], scores) / np.bincount(chosen[:, 0])


class SetMetrics:
    """A backbone's metrics of whole sets, with the distance taken to one reference set."""

    def __init__(self, backbone: Backbone, reference: Outputs) -> None:
        self.backbone = backbone
        self.reference = Statistics.of(reference.features)

    def __call__(self, outputs: Outputs, splits: int = SPLITS) -> dict[str, float]:
        """The figures of one set, under names that say whether they are the standard ones."""
        distance = Statistics.of(outputs.features).distance(self.reference)
        found = {self.backbone.distance_name: distance}
        if self.backbone.classifies:
            splits = min(splits, len(outputs.logits) // 2)
            found[self.backbone.score_name] = inception_score(outputs.logits, splits)[0]
        return found
