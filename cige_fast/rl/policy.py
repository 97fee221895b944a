"""The token policy: each token is drawn from a softmax over its latent's nearest codes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cige_fast.base.choices import Backend
from cige_fast.ops.codebook import Codebook


def _vectors_and_spacing(codebook: Codebook, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """By id: each code, centred, and the squared distance to the last of its k nearest codes."""

    def make() -> tuple[Tensor, Tensor]:
        vectors = codebook.codes.new_zeros((codebook.size, codebook.dim), dtype=torch.float32)
        spacing = vectors.new_ones(codebook.size)
        vectors[codebook.ids] = (codebook.codes - codebook.centre).float()
        distances = codebook.nearest(codebook.codes, k).squared_distances
        spacing[codebook.ids] = distances[:, -1].clamp_min(1e-30)
        return vectors.to(device), spacing.to(device)

    return codebook.layout(("spacing", k, device), make)


class TokenPolicy:
    """For [..., D] latents, P(code) ∝ exp(-distance² / (temperature · spacing)).

    Trained codes crowd in places and are sparse in others, so `spacing` is that around the
    nearest code. Like the set of candidates, it is constant between jumps and has no gradient.
    """

    def __init__(
        self,
        latents: Tensor,
        codebook: Codebook,
        candidates: int,
        temperature: float,
        backend: Backend,
    ) -> None:
        k = min(candidates, codebook.distinct)
        self.shape = latents.shape[:-1]
        self.latents = latents.reshape(-1, codebook.dim)
        self.ids, distances = codebook.nearest(self.latents, k, backend)
        if codebook.metric == "cosine":
            self.latents = F.normalize(self.latents)
        self._vectors, spacing = _vectors_and_spacing(codebook, k, latents.device)
        self._sharpness = 1 / (temperature * spacing[self.ids[:, :1]])
        self.probabilities = (distances * -self._sharpness).softmax(1)

    def draw(self, samples: int, generator: torch.Generator | None) -> Tensor:
        """[latents, samples] places among each latent's candidates."""
        device = self.ids.device if generator is None else generator.device
        shape = len(self.ids), samples
        uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device=device)
        edges = self.probabilities[:, :-1].cumsum(1)
        uniform = uniform.to(edges.device)
        if not edges.is_cpu:
            return torch.searchsorted(edges, uniform, right=True)
        # On a CPU, counting the edges that a draw has passed is several times as fast.
        places = torch.zeros_like(uniform)
        passed = torch.empty_like(uniform)
        for edge in edges.T:
            places += torch.ge(uniform, edge[:, None], out=passed)
        return places.long()

    def tokens(self, choices: Tensor) -> Tensor:
        """[samples, ...] ids."""
        return self.ids.gather(1, choices).T.reshape(-1, *self.shape)

    def surrogate(self, choices: Tensor, advantages: Tensor) -> Tensor:
        """Has the gradient of the samples' mean of Σ advantage · ln P(token).

        `advantages` broadcasts to the shape of the tokens.
        """
        samples = choices.shape[1]
        by_latent = advantages.expand(samples, *self.shape).reshape(samples, -1).T
        weights = self.probabilities * -by_latent.sum(1, keepdim=True)
        weights = weights.scatter_add_(1, choices, by_latent) * (2 / samples * self._sharpness)
        # A latent's weights sum to 0, so of each 2·(code - latent) only the code remains.
        slopes = F.embedding_bag(
            self.ids.clamp_min(0), self._vectors, per_sample_weights=weights, mode="sum"
        )
        return (self.latents * slopes).sum()


def token_entropy(tokens: Tensor) -> Tensor:
    """In bits, for each of [B, H, W] grids. It falls to 0 as an image collapses to flat colour."""
    ordered = tokens.flatten(1).sort(1)[0]
    copies = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    return (ordered.shape[1] / copies).log2().mean(1)
