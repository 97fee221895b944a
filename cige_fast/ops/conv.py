"""One encoder layer: channels-last convolution with repeated edges, bias and ReLU.

No back end reads PyTorch's autocast or TF32 settings, so the caller's cannot change a token.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base.choices import Precision
from cige_fast.ops.backend import Prepared, buffer, choose, cpp, in_float64, kernels, register
from cige_fast.ops.gradients import conv_input_gradient


class Layer(Prepared):
    """Weights [O, I, k, k] and bias [O], with I a multiple of 16 and O of 64."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, relu: bool) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.stride = stride
        self.relu = relu

    def __call__(
        self, values: Tensor, precision: Precision = "fp32", backend: str = "auto"
    ) -> Tensor:
        """float32 [B, H, W, I] -> float32 [B, H / stride, W / stride, O].

        With "bf16" both operands are rounded to bfloat16; the sums stay float32.
        """
        return _op(values, self.handle, precision == "bf16", backend)

    def traced(self, values: Tensor, precision: Precision, backend: str) -> Tensor:
        """The same result, which autograd can follow."""
        return _Traced.apply(values, self, precision, backend)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, layer: Layer, precision: Precision, backend: str
    ) -> Tensor:
        out = layer(values.detach(), precision, backend)
        ctx.layer = layer
        ctx.size = values.shape[1:3]
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        layer = ctx.layer
        if layer.relu:
            gradient = torch.ops.aten.threshold_backward(gradient, ctx.saved_tensors[0], 0)
        weight = layer.layout(gradient.device, lambda: layer.weight.to(gradient.device))
        return conv_input_gradient(gradient, weight, layer.stride, ctx.size), None, None, None


def reference(values: Tensor, layer: Layer, bf16: bool) -> Tensor:
    """The layer in float64, after any rounding of its operands."""
    planes = in_float64(values.bfloat16() if bf16 else values).permute(0, 3, 1, 2)
    weight = layer.weight.bfloat16() if bf16 else layer.weight
    padding = (weight.shape[-1] - layer.stride) // 2
    planes = F.pad(planes, [padding] * 4, mode="replicate")
    out = F.conv2d(planes, weight.to(planes), layer.bias.to(planes), layer.stride)
    if layer.relu:
        out = out.relu()
    return out.permute(0, 2, 3, 1).float().contiguous()


def _empty(values: Tensor, handle: str, bf16: bool, backend: str) -> Tensor:
    layer = Layer.find(handle)
    batch, height, width, _ = values.shape
    return values.new_empty((batch, height // layer.stride, width // layer.stride, len(layer.bias)))


def _conv(values: Tensor, handle: str, bf16: bool, backend: str) -> Tensor:
    layer, device = Layer.find(handle), values.device
    backend = choose(backend, device)
    if not len(values):
        return _empty(values, handle, bf16, backend)
    if backend == "reference":
        return reference(values, layer, bf16).to(device)

    def make() -> object:
        weight = layer.weight.permute(0, 2, 3, 1)
        if backend == "triton":
            return kernels("conv").Filters(weight, layer.bias, bf16, device)
        return cpp().Filters(buffer(weight), buffer(layer.bias), bf16)

    filters = layer.layout((backend, device, bf16), make)
    if backend == "triton":
        return kernels("conv").conv(values, filters, layer.stride, layer.relu)
    out = cpp().conv(buffer(values), filters, layer.stride, layer.relu, torch.get_num_threads())
    return torch.from_numpy(out).to(device)


_op = register("conv", _conv, _empty)
