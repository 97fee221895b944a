"""What each generated token adds to its pair's cosine.

A block's effect is how far the cosine would fall if the generated grid lost it, with the blocks
that match it taken as one term. With exact matching they are one term. A token's credit is the
sum of its blocks' effects, averaged over the references.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.ops import score
from cige_fast.ops.frequency import FrequencyTable

MOST_OF_NORM = 0.75  # the share of the squared norm that one block may take with it


def reference_pair(
    grids: tuple[Tensor, Tensor], table: FrequencyTable, settings: score.ScoreSettings
) -> Tensor:
    hits, idf, (ours, theirs) = score.reference_terms(grids, table, settings)
    n = settings.n
    height, width = grids[0].shape
    if not ours @ theirs > 0:
        return ours.new_zeros(height, width)
    blocks = (height - n + 1) * (width - n + 1)
    (present, wanted), without = (
        score.term_frequency(counts[..., :blocks], settings.form) for counts in (hits, hits[0] - 1)
    )
    lost = idf[:blocks].square() * (present - without)
    product = (lost * wanted / (ours @ theirs)).clamp_max(1)
    norm = (lost * (present + without) / (ours @ ours)).clamp_max(MOST_OF_NORM)
    effects = score.cosine(ours, theirs) * (1 - (1 - product) / (1 - norm).sqrt())
    return F.fold(effects.expand(n * n, -1), (height, width), n)[0]


def _empty(generated: Tensor, *_: Any) -> Tensor:
    return generated.new_empty(generated.shape, dtype=torch.float32)


credit = score.pair_op("credit", reference_pair, _empty)
