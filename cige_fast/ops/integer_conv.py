"""One layer of the integer encoder: a convolution of bytes, with repeated edges.

All of it is integer arithmetic, so every back end and device gives the same bits. An output is
`(sum of weight * input) * scale + bias >> SHIFT`, followed by what its `Kind` does.
"""

import enum

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.ops.backend import Prepared, buffer, choose, cpp, in_float64, kernels, register
from cige_fast.ops.gradients import conv_input_gradient

SHIFT = 14
TOP = 127  # the largest activation
ROOT_OFFSET = 42
ROOT_FLOOR = 6
RUN = 32  # inputs whose products are summed in 16 bits, on processors that gain by it
STEM_RUN = 4
SHORT_LIMIT = 2**15 - 1
HEAD_LIMIT = 2**17  # of a head's output; sums of a few such stay exact in float32


class Kind(enum.IntEnum):
    """What a layer reads, and what it does with a scaled sum `x`."""

    STEM = 0  # reads pixels; floor(sqrt(max(x, 0) + ROOT_OFFSET)) - ROOT_FLOOR, at most TOP
    PLAIN = 1  # x, clamped from 0 to TOP
    RESIDUAL = 2  # x plus the layer's input, clamped from 0 to TOP
    HEAD = 3  # x as float32, plus the enlarged output of a coarser head
    LAST_HEAD = 4  # as HEAD, times `checkerboard`

    @property
    def is_head(self) -> bool:
        """Whether a layer of this kind is linear, and gives float32."""
        return self >= Kind.HEAD

    @property
    def largest_input(self) -> int:
        """The largest value that a layer of this kind may read."""
        return 255 if self is Kind.STEM else TOP


def short_sums(weight: Tensor, kind: Kind) -> Tensor:
    """For each of [O, k, k, I] filters, the largest 16-bit sum that any input could cause.

    A run of inputs has two such sums. Of every four inputs, each sum takes two neighbours.
    """
    run = STEM_RUN if kind is Kind.STEM else RUN
    pairs = weight.double().reshape(len(weight), -1, run // 4, 2, 2)
    signed_parts = torch.stack([pairs, -pairs]).clamp(min=0)
    return kind.largest_input * signed_parts.sum((3, 5)).amax((0, 2, 3))


class IntegerLayer(Prepared):
    """A layer's weights, checked so that no sum can overflow.

    Args:
        weight: int8 [O, k, k, I]. O is a multiple of 32, and so is I except in a stem.
        scale: int32 [O].
        bias: int32 [O].
        stride: of the same parity as k. A side of n inputs gives ceil(n / stride) outputs.
        kind: what follows the convolution.
    """

    def __init__(
        self, weight: Tensor, scale: Tensor, bias: Tensor, stride: int, kind: Kind
    ) -> None:
        super().__init__()
        self.weight = weight
        self.scale = scale
        self.bias = bias
        self.stride = stride
        self.kind = kind
        filters = weight.double().flatten(1) * scale[:, None] * kind.largest_input
        highest = bias + filters.clamp(min=0).sum(1)
        lowest = bias + filters.clamp(max=0).sum(1)
        wide_sums_fit = max(highest.max(), -lowest.min()) < HEAD_LIMIT << SHIFT
        if not (wide_sums_fit and short_sums(weight, kind).max() <= SHORT_LIMIT):
            raise ValueError("an integer layer's weights are so large that its sums could overflow")

    def __call__(
        self, values: Tensor, coarser: Tensor | None = None, backend: str = "auto"
    ) -> Tensor:
        """uint8 [B, H, W, I] -> [B, H', W', O]: uint8, or from a head whole numbers in float32.

        Only a head takes `coarser`, the output of a head at half its resolution.
        """
        return _op(values, coarser, self.handle, backend)

    def input_gradient(
        self, gradient: Tensor, inputs: Tensor, outputs: Tensor | None = None
    ) -> Tensor:
        """The gradient at `inputs`, given that at `outputs`, as if no value were rounded.

        A head is linear, so it is given no `outputs`.
        """
        if outputs is not None:
            levels = outputs.float()
            # Rounding is passed over, but a value at either end of the range is held there.
            gradient = torch.ops.aten.hardtanh_backward(gradient, levels, 0, TOP)
            if self.kind is Kind.STEM:
                gradient.div_(levels.add_(ROOT_FLOOR + 0.5).mul_(2))
        weight = self.layout(("float", gradient.device), lambda: self._in_float(gradient.device))
        found = conv_input_gradient(gradient, weight, self.stride, inputs.shape[1:3])
        return found + gradient if self.kind is Kind.RESIDUAL else found

    def _in_float(self, device: torch.device) -> Tensor:
        weight = self.weight.float() * self.scale.view(-1, 1, 1, 1) / 2**SHIFT
        return weight.permute(0, 3, 1, 2).to(device)


def enlarged(coarser: Tensor, height: int, width: int) -> Tensor:
    """A [B, h, w, C] map at twice its resolution, bilinearly, and cut to that size."""
    planes = F.interpolate(coarser.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear")
    return planes.permute(0, 2, 3, 1)[:, :height, :width]


def checkerboard(like: Tensor) -> Tensor:
    """The bool [H, W, C] mask for a [B, H, W, C] map that gives each cell half of the channels.

    A cell keeps the first half if its row and column add up to an even number, or else the second.
    """
    rows, columns, channels = (torch.arange(side, device=like.device) for side in like.shape[1:])
    is_odd = (rows[:, None] + columns) % 2 == 1
    return is_odd[..., None] == (channels >= len(channels) // 2)


def reference(values: Tensor, coarser: Tensor | None, layer: IntegerLayer) -> Tensor:
    """The layer in float64, which holds all of its integers exactly."""
    inputs = in_float64(values)
    _, height, width, _ = inputs.shape
    pad = (layer.weight.shape[1] - layer.stride) // 2
    padding = pad, pad + -width % layer.stride, pad, pad + -height % layer.stride
    planes = F.pad(inputs.permute(0, 3, 1, 2), padding, mode="replicate")
    weight = layer.weight.permute(0, 3, 1, 2).to(inputs)
    sums = F.conv2d(planes, weight, stride=layer.stride).permute(0, 2, 3, 1).round()
    out = ((sums * layer.scale.to(inputs) + layer.bias.to(inputs)) / 2**SHIFT).floor()
    if layer.kind.is_head:
        if coarser is not None:
            out += enlarged(in_float64(coarser), out.shape[1], out.shape[2]).floor()
        if layer.kind is Kind.LAST_HEAD:
            out *= checkerboard(out)
        return out.float().contiguous()
    if layer.kind is Kind.RESIDUAL:
        out += inputs
    if layer.kind is Kind.STEM:
        out = (out.clamp(min=0) + ROOT_OFFSET).sqrt().floor() - ROOT_FLOOR
    return out.clamp(0, TOP).byte().contiguous()


def _empty(values: Tensor, coarser: Tensor | None, handle: str, backend: str) -> Tensor:
    layer = IntegerLayer.find(handle)
    batch, height, width, _ = values.shape
    shape = batch, -(-height // layer.stride), -(-width // layer.stride), len(layer.bias)
    return values.new_empty(shape, dtype=torch.float32 if layer.kind.is_head else torch.uint8)


def _integer_conv(values: Tensor, coarser: Tensor | None, handle: str, backend: str) -> Tensor:
    layer = IntegerLayer.find(handle)
    device = values.device
    backend = choose(backend, device)
    if not values.shape[0]:
        return _empty(values, coarser, handle, backend)
    if backend == "reference":
        return reference(values, coarser, layer).to(device)
    parts = layer.weight, layer.scale, layer.bias
    if backend == "triton":
        module = kernels("integer_conv")
        filters = layer.layout(device, lambda: module.Filters.of(*parts, device))
        return module.integer_conv(values, coarser, filters, layer.stride, int(layer.kind))
    filters = layer.layout(
        "cpp", lambda: cpp().IntegerFilters(*map(buffer, parts), layer.stride, int(layer.kind))
    )
    added = None if coarser is None else buffer(coarser)
    return torch.from_numpy(filters.conv(buffer(values), added, torch.get_num_threads())).to(device)


_op = register("integer_conv", _integer_conv, _empty)
