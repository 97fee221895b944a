import math

import pytest
import torch
from torch.nn import functional as F

from cige_fast.ops.conv import Layer

SHAPES = [(48, 64, 4, 2), (64, 64, 3, 1), (64, 128, 1, 1), (128, 64, 1, 1)]


def layer_and_values(inputs, outputs, kernel, stride, relu=True, side=(10, 14)):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, kernel, kernel) / (inputs * kernel**2) ** 0.5
    return Layer(weight, torch.randn(outputs), stride, relu), torch.randn(2, *side, inputs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_against_float64(on, shape, precision):
    layer, values = layer_and_values(*shape, relu=shape[0] != 128)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    if on.interpreted:  # it does not round to the nearest bf16
        values = values.to(dtype).float()
    padded = F.pad(
        values.to(dtype).double().permute(0, 3, 1, 2), [(shape[2] - shape[3]) // 2] * 4, "replicate"
    )
    expected = F.conv2d(padded, layer.weight.to(dtype).double(), layer.bias.double(), layer.stride)
    expected = (expected.relu() if layer.relu else expected).permute(0, 2, 3, 1)
    out = layer(on(values), precision, on.backend)
    assert (out.cpu() - expected).norm() / expected.norm() < 2e-6


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nan_stays_in_its_image(on, precision):
    layer, values = layer_and_values(*SHAPES[0], side=(2, 2))
    alone = layer(on(values[:1]), precision, on.backend)
    values[1, 0, 0, 0] = math.nan
    out = layer(on(values), precision, on.backend)
    assert out[1].isnan().all() and torch.equal(out[:1], alone)
