"""Weighting one loss by the size of its gradient beside another's."""

import torch
from torch import Tensor

from cige_fast.base.scalars import as_number
from cige_fast.rl.recipes import MAX_SHARE, SHARE


def combine_losses(own: Tensor, extra: Tensor, output: Tensor, share: float = SHARE) -> Tensor:
    """`own` plus `extra`, weighted so that `extra` pulls on each image by a share of `own`'s pull.

    The pull of a loss on an image is the length of its gradient there. So the result does not
    depend on the scale of `extra`, and one share suits losses and images of many kinds.

    Args:
        own: the scalar loss that the generator is trained with, such as L1.
        extra: the scalar loss to add, such as `reward_loss`. It is followed back only through
            `output`.
        output: the generator's batch of images, from which both losses were computed.
        share: the length of the gradient of `extra`, over that of `own`.

    Returns:
        A scalar to call `backward` on. Its value is that of `own`.
    """
    share = as_number(share, "share", 0, MAX_SHARE)
    for name, loss in ("own", own), ("extra", extra):
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(f"{name} must be a loss, which is a tensor with a single value")
    if not isinstance(output, Tensor) or output.dim() < 2:
        raise TypeError("output must be the tensor of images that both losses were computed from")
    if not torch.is_grad_enabled() or share == 0:
        return own
    if output.dtype == torch.float16:
        raise TypeError(
            "the gradient of a float16 output is too small to measure; "
            "set output = output.float() before computing the two losses"
        )
    own_gradient = _gradient(own, "own", output)
    extra_gradient = _gradient(extra, "extra", output)
    extra_length = _lengths(extra_gradient)
    direction = extra_gradient / extra_length.masked_fill(extra_length == 0, 1)
    surrogate = (output * (share * _lengths(own_gradient) * direction)).sum()
    return own + (surrogate - surrogate.detach())


def _gradient(loss: Tensor, name: str, output: Tensor) -> Tensor:
    """The gradient of a loss at `output`, in at least float32. The graph is left whole."""
    gradient = None
    if loss.requires_grad and output.requires_grad:
        [gradient] = torch.autograd.grad(loss, output, retain_graph=True, allow_unused=True)
    if gradient is None:
        raise ValueError(
            f"{name} has no gradient at output; pass as output the generator's own tensor, "
            "before any clamping or detaching that only one of the losses has"
        )
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32))


def _lengths(gradient: Tensor) -> Tensor:
    """Each image's Euclidean length, in a shape that broadcasts over the image."""
    return torch.linalg.vector_norm(gradient, dim=tuple(range(1, gradient.dim())), keepdim=True)
