"""What the studies share."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cige_fast.data.batches import in_runs, prefetched
from cige_fast.data.files import read_any
from cige_fast.data.sources import Item
from cige_fast.metrics import Statistics, inception_score
from cige_fast.metrics.backbones import Backbone, Outputs
from cige_fast.metrics.inception_score import SPLITS
from cige_fast.reward import Reward

SIDE = 256  # the paper's levels are in pixels of an image of this size


def squares(images: Sequence[Item], about: str | None) -> Iterator[np.ndarray]:
    """Batches of uint8 [SIDE, SIDE, 3] images."""

    def read(image: Item) -> np.ndarray:
        return np.asarray(Image.fromarray(read_any(image)).resize((SIDE, SIDE)))

    with tqdm(total=len(images), desc=about, unit="image", disable=not about or None) as bar:
        for batch in prefetched(read, in_runs(images)):
            yield np.stack(batch)
            bar.update(len(batch))


def scores(reward: Reward, ours: Tensor, theirs: Tensor) -> np.ndarray:
    """Of token grids."""
    found = reward.score_tokens(ours, theirs)
    return found.double().numpy(force=True)


def set_metrics(
    backbone: Backbone, outputs: Outputs, reference: Statistics, splits: int = SPLITS
) -> dict[str, float]:
    """The metrics of a whole set, under names that say whether they are the standard ones."""
    figures = {backbone.distance_name: Statistics.of(outputs.features).distance(reference)}
    if backbone.classifies:
        splits = min(splits, len(outputs.logits) // 2)
        figures[backbone.score_name] = inception_score(outputs.logits, splits)[0]
    return figures
