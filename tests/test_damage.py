"""The changes that the studies make to photos."""

import numpy as np

from cige_fast.data import damage


def test_the_swirl_is_scikit_images(photos):
    from skimage.transform import swirl

    expected = swirl(photos[0], (127.5, 127.5), 4, 25, preserve_range=True)
    assert np.abs(damage.swirl(photos[:1], 4)[0] - expected).max() < 0.51
    assert np.array_equal(damage.swirl(photos, 0), photos)


def test_rectangles_and_flat_colour():
    white = np.full((20, 40, 80, 3), 255, np.uint8)
    areas = (damage.rectangles(white, 0.25) == 0).mean((1, 2, 3))
    assert (areas > 1 / 16).all() and areas.max() <= 5 / 16
    assert (damage.flat(damage.letterbox(white, 0.2)) == 255).all()


def test_a_shift_repeats_the_edges(photos):
    padded = np.pad(photos, [(0, 0), (3, 0), (5, 0), (0, 0)], "edge")
    assert np.array_equal(damage.shift(photos, 5, 3), padded[:, :256, :256])


def test_a_crop_takes_its_share_from_each_edge():
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (1, 50, 200, 3))
    cropped = damage.crop(ramp, 0.1)
    assert cropped.shape == ramp.shape
    assert (cropped.min(), cropped.max()) == (20, 179)


def test_pixelating_repeats_the_means_of_blocks(photos):
    means = photos.reshape(4, 64, 4, 64, 4, 3).mean((2, 4))
    assert np.abs(damage.pixelate(photos, 4) - means.repeat(4, 1).repeat(4, 2)).max() <= 0.5


def test_brightness_clips():
    levels = np.array([0, 100, 250], np.uint8).reshape(1, 1, 1, 3)
    assert damage.brightness(levels, offset=15).ravel().tolist() == [15, 115, 255]
    assert damage.brightness(levels, factor=0.1).ravel().tolist() == [0, 10, 25]


def test_only_the_backdrop_of_a_cut_out_changes(photos):
    def backdrop(**options):
        return damage.on_backdrop(photos, 255, **options) != damage.on_backdrop(
            photos, 240, **options
        )

    assert backdrop().mean() == 0.75
    outside = backdrop(cut_out=True)
    assert np.allclose(1 - outside.mean((1, 2, 3)), 0.133, atol=0.005)
    assert not np.array_equal(outside[0], outside[1])
