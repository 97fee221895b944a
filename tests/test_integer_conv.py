import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from cige_fast.ops import integer_conv
from cige_fast.ops.gradients import conv_input_gradient
from cige_fast.ops.integer_conv import SHORT_LIMIT, TOP, IntegerLayer, Kind, short_sums

# inputs, outputs, kernel, stride, kind
SHAPES = [
    (3, 32, 8, 4, Kind.STEM),
    (32, 64, 4, 2, Kind.PLAIN),
    (96, 96, 3, 1, Kind.RESIDUAL),
    (160, 32, 1, 1, Kind.HEAD),
    (64, 32, 1, 1, Kind.LAST_HEAD),
]


def layer_and_values(shape, size, seed=0, batch=2):
    inputs, outputs, kernel, stride, kind = shape
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *sides):
        return torch.randint(low, high + 1, sides, generator=generator, dtype=torch.int32)

    largest = 64 if kind is Kind.STEM else 16
    weight = integers(-largest, largest, outputs, kernel, kernel, inputs).to(torch.int8)
    scale = integers(1, 900 if kind is Kind.STEM else 60, outputs)
    layer = IntegerLayer(weight, scale, integers(-(2**19), 2**19, outputs), stride, kind)
    values = integers(0, kind.largest_input, batch, *size, inputs).byte()
    halved = (size[0] + 1) // 2, (size[1] + 1) // 2
    coarser = integers(-9999, 9999, batch, *halved, outputs).float() if kind.is_head else None
    return layer, values, coarser


@pytest.mark.parametrize("size", [(1, 1), (9, 13)], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape[-1].name)
def test_every_back_end_gives_the_same_bits(on, shape, size):
    layer, values, coarser = layer_and_values(shape, size)
    expected = integer_conv.reference(values, coarser, layer)
    found = layer(on(values), None if coarser is None else on(coarser), on.backend)
    assert len(expected.unique()) > 5
    assert found.dtype == expected.dtype and torch.equal(found.cpu(), expected)


@settings(max_examples=40)
@given(st.sampled_from(SHAPES), st.integers(1, 40), st.integers(1, 40), st.integers(1, 5))
def test_cpp_at_any_size(shape, height, width, batch):
    layer, values, coarser = layer_and_values(shape, (height, width), seed=height, batch=batch)
    expected = integer_conv.reference(values, coarser, layer)
    assert torch.equal(layer(values, coarser, "cpp"), expected)


def test_one_output_by_hand(on):
    weight = torch.zeros(32, 3, 3, 32, dtype=torch.int8)
    weight[0, 0, 0, 1] = -3  # reads above and to the left, where the edge is repeated
    scale = torch.full((32,), 2**13, dtype=torch.int32)
    layer = IntegerLayer(weight, scale, torch.zeros(32, dtype=torch.int32), 1, Kind.RESIDUAL)
    values = torch.zeros(1, 2, 2, 32, dtype=torch.uint8)
    values[0, 0, 0, :2] = torch.tensor([100, 7])
    assert layer(on(values), None, on.backend)[0, 0, 0, :2].tolist() == [100 - 11, 7]


def test_the_largest_weights_do_not_overflow_and_larger_ones_are_refused(on):
    weight = torch.full((32, 1, 1, 32), 16, dtype=torch.int8)
    weight[:, 0, 0, 0] = 18
    weight[1::2] *= -1
    ones = torch.ones(32, dtype=torch.int32)
    assert SHORT_LIMIT - TOP < short_sums(weight, Kind.HEAD).max() <= SHORT_LIMIT
    layer = IntegerLayer(weight, ones << integer_conv.SHIFT, 0 * ones, 1, Kind.HEAD)
    found = layer(on(torch.full((1, 1, 1, 32), TOP, dtype=torch.uint8)), None, on.backend)
    assert found.flatten().tolist() == [514 * TOP, -514 * TOP] * 16
    with pytest.raises(ValueError, match="overflow"):
        IntegerLayer(weight, ones << 20, ones, 1, Kind.HEAD)
    weight[0, 0, 0, 1] += 1
    with pytest.raises(ValueError, match="overflow"):
        IntegerLayer(weight, ones, ones, 1, Kind.HEAD)


@pytest.mark.parametrize("size", [(1, 2), (8, 11)], ids=str)
@pytest.mark.parametrize("kernel, stride", [(8, 4), (4, 2), (3, 1), (1, 1)])
def test_the_backward_pass_is_autograds(kernel, stride, size):
    torch.manual_seed(0)
    planes = torch.randn(2, 3, *size, requires_grad=True)
    weight = torch.randn(5, 3, kernel, kernel)
    pad = (kernel - stride) // 2
    padding = pad, pad + -size[1] % stride, pad, pad + -size[0] % stride
    out = F.conv2d(F.pad(planes, padding, mode="replicate"), weight, stride=stride)
    gradient = torch.randn_like(out)
    out.backward(gradient)
    found = conv_input_gradient(gradient.permute(0, 2, 3, 1), weight, stride, size)
    torch.testing.assert_close(found.permute(0, 3, 1, 2), planes.grad, atol=1e-4, rtol=1e-4)
