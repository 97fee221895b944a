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
    """The float64 [H, W] credits of a generated grid against one reference."""
    terms = score.reference_terms(grids, table, settings)
    n = settings.n
    height, width = grids[0].shape
    product = terms.ours @ terms.theirs
    if not product > 0:
        return product.new_zeros(height, width)
    blocks = (height - n + 1) * (width - n + 1)
    in_generated, in_reference = terms.hits[:, :blocks]
    present = score.term_frequency(in_generated, settings.form)
    without = score.term_frequency(in_generated - 1, settings.form)
    wanted = score.term_frequency(in_reference, settings.form)
    lost = terms.idf[:blocks].square() * (present - without)
    of_product = (lost * wanted / product).clamp_max(1)
    of_norm = (lost * (present + without) / (terms.ours @ terms.ours)).clamp_max(MOST_OF_NORM)
    cosine = score.cosine(terms.ours, terms.theirs)
    effects = cosine * (1 - (1 - of_product) / (1 - of_norm).sqrt())
    return F.fold(effects.expand(n * n, -1), (height, width), n)[0]


def _empty(generated: Tensor, *_: Any) -> Tensor:
    return generated.new_empty(generated.shape, dtype=torch.float32)


credit = score.pair_op("credit", reference_pair, _empty)
