"""One encoder layer: channels-last convolution with repeated edges, bias and ReLU.

No back end reads PyTorch's autocast or TF32 settings, so the caller's cannot change a token.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base.numerics import Precision
from cige_fast.ops.backend import Prepared, buffer, choose, cpp, in_float64, kernels, register


class Layer(Prepared):
    """Weights [O, I, k, k] and bias [O], with I a multiple of 16 and O of 64."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, relu: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.stride, self.relu = weight, bias, stride, relu

    def __call__(
        self, values: Tensor, precision: Precision = "fp32", backend: str = "auto"
    ) -> Tensor:
        """float32 [B, H, W, I] -> float32 [B, H / stride, W / stride, O].

        With "bf16" both operands are rounded to bfloat16; the sums stay float32.
        """
        return _op(values, self.handle, precision == "bf16", backend)

    def traced(self, values: Tensor) -> Tensor:
        """The layer in PyTorch, which autograd can follow."""
        weights = self.layout(
            values.device, lambda: (self.weight.to(values.device), self.bias.to(values.device))
        )
        return _in_torch(values, *weights, self)


def _in_torch(values: Tensor, weight: Tensor, bias: Tensor, layer: Layer) -> Tensor:
    values = values.permute(0, 3, 1, 2)
    if padding := (weight.shape[-1] - layer.stride) // 2:
        values = F.pad(values, [padding] * 4, mode="replicate")
    out = F.conv2d(values, weight, bias, layer.stride)
    return (out.relu_() if layer.relu else out).permute(0, 2, 3, 1)


def reference(values: Tensor, layer: Layer, bf16: bool) -> Tensor:
    values, weight = (in_float64(x.bfloat16() if bf16 else x) for x in (values, layer.weight))
    return _in_torch(values, weight.to(values), layer.bias.to(values), layer).float().contiguous()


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
