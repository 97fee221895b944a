import math

import pytest
import torch

from cige_fast.ops.patches import patches


@pytest.mark.parametrize("patch", [1, 4])
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "grey", "sliced"])
def test_layouts(on, layout, patch):
    pixels = on(
        torch.randint(
            256, (2, 3, 8, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )
    )
    pixels = {
        "nchw": pixels,
        "nhwc": pixels.contiguous(memory_format=torch.channels_last),
        "grey": pixels[:, :1].expand(-1, 3, -1, -1),
        "sliced": pixels[..., 1::2],
    }[layout]
    out, pixels = patches(pixels, patch, 0.0, 255.0, on.backend).cpu(), pixels.cpu()
    for y in range(8 // patch):
        for x in range(out.shape[2]):
            piece = pixels[:, :, y * patch : (y + 1) * patch, x * patch : (x + 1) * patch]
            assert torch.equal(out[:, y, x], piece.permute(0, 2, 3, 1).flatten(1) / 255)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_overshoot_is_clamped_and_the_rest_is_nan(on, dtype):
    values = torch.tensor([-1.5, -1, 0, 1, 1.5, 1.51, -1.51, math.inf, math.nan], dtype=dtype)
    out = patches(on(values).expand(1, 3, 1, -1), 1, -1.0, 2.0, on.backend)[0, 0, :, 0]
    assert out[:5].tolist() == [0, 0, 0.5, 1, 1] and out[5:].isnan().all()
