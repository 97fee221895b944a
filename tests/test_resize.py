import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from cige_fast.ops.pixel_bytes import pixel_bytes
from cige_fast.ops.resize import resize

LAYOUTS = ["nchw", "nhwc", "grey", "sliced"]


def pixels_in(layout, size, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    wide = torch.randint(256, (2, 3, size[0], 2 * size[1]), generator=generator).byte().to(device)
    pixels = wide[..., : size[1]].contiguous()
    return {
        "nchw": pixels,
        "nhwc": pixels.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
        "grey": pixels[:, :1].expand(-1, 3, -1, -1),
        "sliced": wide[..., 1::2],
    }[layout]


def by_pytorch(pixels, size):
    resized = F.interpolate(pixels.cpu().double() / 255, size, mode="bicubic", antialias=True)
    return resized.clamp(0, 1).permute(0, 2, 3, 1).float()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("before, after", [((37, 21), (5, 9)), ((2, 19), (7, 3))], ids=str)
def test_resizing_is_pytorchs(on, layout, before, after):
    pixels = pixels_in(layout, before, on.device)
    found = resize(pixels, *after, 0.0, 255.0, on.backend)
    torch.testing.assert_close(found.cpu(), by_pytorch(pixels, after), atol=1e-5, rtol=0)
    if not on.interpreted:
        assert torch.equal(
            resize((pixels.cpu() / 255).to(on.device), *after, 0, 1, on.backend), found
        )


@settings(max_examples=150)
@given(st.sampled_from(LAYOUTS), *[st.integers(1, 150)] * 2, *[st.integers(2, 150)] * 2)
def test_cpp_resizes_between_any_sizes(layout, height, width, new_height, new_width):
    pixels = pixels_in(layout, (height, width))
    found = resize(pixels, new_height, new_width, 0.0, 255.0, "cpp")
    expected = by_pytorch(pixels, (new_height, new_width))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1.51, -1.51])
def test_a_bad_value_spoils_its_own_image_alone(on, bad):
    images = on(torch.full((2, 3, 9, 35), 1.5))
    images[1, 2, -1, -1] = bad
    found = resize(images, 2, 3, -1.0, 2.0, on.backend).cpu()
    assert torch.allclose(found[0], torch.ones(1)) and found[1].isnan().any()
    levels, spoilt = pixel_bytes(images, -1.0, 2.0, on.backend)
    assert (levels[0] == 255).all() and spoilt.tolist() == [False, True]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bytes_survive_every_type_and_layout(on, layout):
    pixels = pixels_in(layout, (5, 37), on.device)
    for given_as, low, span in (
        (pixels, 0.0, 255.0),
        (pixels / 255, 0.0, 1.0),
        (pixels.half() / 255, 0.0, 1.0),
        ((pixels.double() + 0.49) / 127.5 - 1, -1.0, 2.0),
    ):
        levels, spoilt = pixel_bytes(given_as, low, span, on.backend)
        assert torch.equal(levels, pixels.permute(0, 2, 3, 1)) and not spoilt.any()
