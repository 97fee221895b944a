"""Seeded codebooks and latents, for the tests and the benchmarks."""

import torch

HARD = (
    "duplicated", "all equal", "nearly equal", "far latents", "very far latents", "large offset",
    "tiny", "huge", "one outlier", "two tight clusters", "dead codes", "lattice", "on the codes",
    "between two codes",
)  # fmt: skip


def codes_and_latents(kind, size, dim, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(size + count, dim, generator=generator)
    codes, latents = points[:size], points[size:]
    picks = torch.randint(size, (count,), generator=generator)
    match kind:
        case "gaussian":
            pass
        case "low rank":  # like a trained codebook: few large axes, and crowded near the middle
            rotation = torch.linalg.qr(torch.randn(dim, dim, generator=generator))[0]
            spread = torch.randn(size + count, 1, generator=generator).exp()
            points.copy_((points * 0.7 ** torch.arange(dim) * spread) @ rotation)
        case "duplicated":
            codes.copy_(codes[torch.randint(max(1, size // 4), (size,), generator=generator)])
        case "all equal":
            codes.copy_(codes[:1].clone())
        case "nearly equal":
            codes.copy_(codes[:1] + 1e-6 * codes)
        case "far latents":
            latents *= 300
        case "very far latents":
            latents *= 10 ** torch.linspace(3, 30, count)[:, None]
        case "large offset":
            points += 1e4
        case "tiny":
            points *= 1e-30
        case "huge":
            points *= 1e30
        case "one outlier":
            codes[size // 2] *= 1e6
        case "two tight clusters":
            points[::2] += 3e3
        case "dead codes":
            points[::2] *= 1e-25
        case "lattice":  # many exact ties
            points.copy_(points.round())
            latents += 0.5
        case "on the codes":
            latents.copy_(codes[picks])
        case "between two codes":  # nearer to one by less than fp16 can tell
            others = torch.cdist(codes[picks], codes).topk(min(2, size), largest=False)[1][:, -1]
            latents.copy_(codes[picks].lerp(codes[others], 0.5 + 1e-4 * latents[:, :1]))
        case _:
            raise ValueError(kind)
    return codes, latents


def token_grids(count, height, width, vocabulary, seed=0):
    """Grids with flat runs, as real ones have."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(vocabulary, (count, height, width), generator=generator)
    flat = (
        torch.rand(count, height, width, generator=generator)
        < torch.linspace(-1, 1, height)[:, None]
    )
    return tokens.masked_fill(flat, vocabulary - 1)
