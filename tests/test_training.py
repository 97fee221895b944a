import pytest
import torch

from cige_fast.training.descent import Descent
from cige_fast.training.seeding import seeded


def test_seeding_repeats_and_leaves_the_callers_generator():
    before = torch.get_rng_state()
    with seeded(3):
        drawn = torch.rand(4)
    assert torch.equal(drawn, torch.rand(4, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_step_is_clipped_and_divergence_leaves_the_weights():
    weight = torch.zeros(1, requires_grad=True)
    descent = Descent(torch.optim.SGD([weight]))
    descent.set_rates([0.5])
    descent.step(100 * weight.sum(), "at step 0")
    assert weight.item() == pytest.approx(-0.5)
    with pytest.raises(ValueError, match="diverged at step 1"):
        descent.step(torch.nan * weight.sum(), "at step 1")
    assert weight.item() == pytest.approx(-0.5)
