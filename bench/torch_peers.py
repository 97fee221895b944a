"""The reward as one would write it in plain PyTorch."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import cige_fast as cige
from cige_fast.ops import block_hash
from cige_fast.tokenizers.vqvae import PATCH, VQVAE


def eager_lookup(latents: Tensor, codes: Tensor) -> Tensor:
    """Each latent's nearest code, by the usual expansion of the squared distance."""
    distances = (
        latents.square().sum(1, keepdim=True) + codes.square().sum(1) - 2 * latents @ codes.T
    )
    return distances.argmin(1)


def eager_encoder(tokenizer: VQVAE, device: str) -> Callable[[Tensor], Tensor]:
    """The VQ-VAE's encoder as PyTorch modules: [B, 3, H, W] -> [B, H / 8, W / 8, 64]."""
    modules: list[nn.Module] = []
    for layer in tokenizer.layers:
        outputs, inputs, kernel, _ = layer.weight.shape
        conv = nn.Conv2d(
            inputs,
            outputs,
            kernel_size=kernel,
            stride=layer.stride,
            padding=(kernel - layer.stride) // 2,
            padding_mode="replicate" if kernel > 1 else "zeros",
        )
        conv.load_state_dict({"weight": layer.weight, "bias": layer.bias})
        modules += [conv, nn.ReLU(inplace=True)] if layer.relu else [conv]
    network = nn.Sequential(*modules).requires_grad_(False)
    network.to(device, memory_format=torch.channels_last)

    def encode(images: Tensor) -> Tensor:
        tiles = images.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH)
        patches = tiles.permute(0, 2, 3, 4, 5, 1).flatten(3).permute(0, 3, 1, 2)
        return network(patches).permute(0, 2, 3, 1)

    return encode


class TokenScorer:
    """Batched CIGE at n = 2, beta = 0.25 and tf = "count", for equal grids of ids below 2^13."""

    def __init__(self, index: cige.Index, device: str) -> None:
        self.keys = index.table.keys.to(device)
        self.counts = index.table.counts.to(device)
        self.log_documents = math.log(index.documents)

    def by_comparing(self, generated: Tensor, reference: Tensor) -> Tensor:
        """Every block against every block; `torch.compile` fuses it."""
        blocks, counts = self._blocks(generated, reference)
        equal = [(ids[:, :, None] == ids[:, None, :]).int() for ids in blocks.int()]
        matches = sum(equal) >= 2
        ours = torch.arange(matches.shape[2], device=counts.device) < matches.shape[2] // 2
        hits = (matches * torch.where(ours, 1, 1 << 16).int()).sum(2, dtype=torch.int32)
        return self._cosine(hits, (matches * counts[:, None, :]).amax(2))

    def by_sorting(self, generated: Tensor, reference: Tensor) -> Tensor:
        """Inclusion and exclusion over the 11 sets of two or more positions, in one sort."""
        blocks, counts = self._blocks(generated, reference)
        subsets = [s for size in (2, 3, 4) for s in itertools.combinations(range(4), size)]
        keys = torch.stack([sum(blocks[p] << 13 * p for p in subset) for subset in subsets])
        keys, order = keys.sort(2)
        classes = F.pad(keys[..., 1:] != keys[..., :-1], (1, 0)).cumsum(2)
        classes = torch.empty_like(classes).scatter_(2, order, classes)
        share = torch.where(
            torch.arange(keys.shape[2], device=keys.device) < keys.shape[2] // 2, 1, 1 << 16
        ).int()
        zeros = torch.zeros_like(classes, dtype=torch.int32)
        sums = zeros.scatter_add(2, classes, share.expand_as(classes)).gather(2, classes)
        hits = sums[:6].sum(0) - 2 * sums[6:10].sum(0) + 3 * sums[10]
        df = zeros[:6].scatter_reduce(2, classes[:6], counts.expand(6, -1, -1), "amax")
        return self._cosine(hits, df.gather(2, classes[:6]).amax(0))

    def _blocks(self, generated: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        grids = torch.stack([generated, reference], 1)
        keys = block_hash.reference(grids, 2).flatten(1)
        places = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        counts = self.counts[places] * (self.keys[places] == keys)
        return block_hash.blocks(grids, 2).flatten(1, 3).permute(2, 0, 1).contiguous(), counts

    def _cosine(self, hits: Tensor, df: Tensor) -> Tensor:
        ours = (hits & 0xFFFF).float()
        theirs = (hits >> 16).float()
        weight = (self.log_documents - df.clamp_min(1).log()) / (ours + theirs).sqrt()
        return F.cosine_similarity(ours * weight, theirs * weight)
