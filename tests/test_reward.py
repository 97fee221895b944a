import copy
import math
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import cige_fast as cige
from cige_fast.data import damage
from cige_fast.ops import backend


@pytest.fixture(scope="module")
def blurred(photos):
    return damage.blur(photos, 2)


@pytest.fixture(scope="module")
def expected(reward, blurred, photos):
    return reward(blurred, photos)


def floats(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def test_the_default_tokenizer_ranks_damage(reward, photos, expected):
    assert reward(photos, photos).tolist() == [1] * 4
    assert reward(damage.jpeg(photos, 90), photos).mean() > 0.95
    assert (reward(damage.blur(photos, 4), photos) < expected).all()
    assert reward(np.roll(photos, 1, 0), photos).mean() < 0.2


def test_plain_colours_do_not_match_each_other(reward):
    colours = ["white", "black", "grey", "red", "blue", "green", "yellow"]
    plain = [Image.new("RGB", (256, 256), colour) for colour in colours]
    assert (reward.matrix(plain, plain) - torch.eye(len(plain))).abs().max() < 0.2
    grain = np.random.default_rng(0).normal(0, 2, (len(plain), 256, 256, 1))
    grainy = (20 + 0.84 * np.stack(plain) + grain).astype(np.uint8)
    assert (reward.matrix(grainy, grainy) - torch.eye(len(plain))).mean() < 0.2


def test_back_ends_agree(on, reward, blurred, photos):
    # The interpreter is slow, and the default's encoder has an exact test of its own.
    tokenizer, size = ("vqvae", 32) if on.interpreted else (None, 256)
    ours, theirs = (
        cige.Reward(tokenizer, backend=name, size=size) for name in (on.backend, "reference")
    )
    if on.interpreted:
        blurred, photos = blurred[:, :32, :32], photos[:, :32, :32]
    scores = ours(on(blurred[:2]), on(photos[:2]))
    assert scores.dtype == torch.float32 and scores.device.type == on.device.type
    assert torch.allclose(scores.cpu(), theirs(blurred[:2], photos[:2]), atol=2e-3)


@pytest.mark.parametrize("shape", [(256, 256), (300, 200), (40, 40)], ids=str)
def test_every_form_of_a_picture_scores_the_same(reward, photos, tmp_path, shape):
    pixels = np.stack([Image.fromarray(photo).resize(shape).rotate(1) for photo in photos])
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for path, picture in zip(paths, pixels, strict=True):
        Image.fromarray(picture).save(path)
    forms = [
        torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(),
        floats(pixels),
        floats(pixels).permute(0, 2, 3, 1).contiguous(),
        pixels / 255,
        pixels[:, ::-1].copy()[:, ::-1],
        list(pixels),
        list(floats(pixels)),
        [Image.fromarray(picture) for picture in pixels],
        paths,
        (str(paths[0]), Image.open(paths[1]), pixels[2], floats(pixels)[3]),
    ]
    scores = reward(pixels, photos)
    assert (scores > 0).all()
    for form in forms:
        assert torch.equal(reward(form, photos), scores)


def test_grey_tensors_and_mixed_sizes(reward, photos):
    grey = photos[..., 1:2]
    assert torch.equal(reward.tokenize(grey), reward.tokenize(grey.repeat(3, 3)))
    mixed = [photos[0], photos[1, :100], photos[2, :, :77, 0]]
    assert torch.equal(reward.tokenize(mixed), torch.cat([reward.tokenize([one]) for one in mixed]))


def test_value_range_and_overshoot(reward, blurred, photos, expected):
    signed = cige.Reward(reward.tokenizer, reward.index, value_range=(-1, 1))
    assert torch.allclose(signed(2 * floats(blurred) - 1, photos), expected, atol=2e-3)
    for wild in 1.4 * floats(blurred) - 0.2, 1.4 * floats(blurred)[..., :200] - 0.2:
        assert torch.equal(reward(wild, photos), reward(wild.clamp(0, 1), photos))


def test_tokens_and_several_references(reward, blurred, photos, expected):
    tokens = reward.tokenize(photos)
    assert tokens.shape == (4, 32, 32)
    for form in tokens, tokens.short(), tokens.numpy(), list(tokens):
        assert torch.equal(reward(blurred, form), expected)
    both = np.stack([photos, blurred], 1)
    for form in (
        both,
        [list(two) for two in both],
        torch.stack([tokens, reward.tokenize(blurred)], 1),
    ):
        assert torch.allclose(reward(blurred, form), (expected + 1) / 2)


def test_independent_of_the_batch_and_of_torch_settings(reward, blurred, photos, expected):
    assert torch.equal(
        reward(np.tile(blurred, (5, 1, 1, 1))[1:], np.tile(photos, (5, 1, 1, 1))[1:]),
        expected.repeat(5)[1:],
    )
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(5)
        torch.set_default_dtype(torch.float64)
        with torch.autocast("cpu", torch.bfloat16):
            scores = cige.Reward()(floats(blurred).requires_grad_(), photos)
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
    assert (
        torch.equal(scores, expected) and not scores.requires_grad and scores.dtype == torch.float32
    )


def test_eight_threads_at_once(blurred, photos, expected):
    fresh = cige.Reward()
    with ThreadPoolExecutor(8) as pool:
        assert all(
            torch.equal(scores, expected)
            for scores in pool.map(fresh, [blurred] * 32, [photos] * 32)
        )


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_forked_workers_after_the_parent_used_its_threads(reward, blurred, photos, expected):
    def score(_):
        tokens = reward.tokenize(photos)
        grids = tokens.numpy(), tokens[:, None].numpy()
        ones = backend.cpp().score(*grids, reward.index.table.for_cpp(), 2592, 8192, 2, 2, 0, 3)
        return reward(blurred, tokens) * torch.from_numpy(ones)  # `ones` came from three threads

    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=score, multiprocessing_context="fork", timeout=60
    )
    assert [torch.equal(scores, expected) for scores in loader] == [True] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_plain_fork_does_not_hang_in_pytorch(reward):
    images = torch.rand(20, 3, 300, 300)
    reward(images, images)
    child = multiprocessing.get_context("fork").Process(
        target=reward, args=(images, images), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_copies_and_pickles(reward, blurred, photos, expected):
    for twin in copy.deepcopy(reward), pickle.loads(pickle.dumps(reward)):
        assert twin.signature == reward.signature and torch.equal(twin(blurred, photos), expected)


def test_torch_compile_passes_through(reward, blurred, photos, expected):
    compiled = torch.compile(lambda a, b: 2 * reward(a, b), fullgraph=True, backend="aot_eager")
    for count in 4, 2, 3:
        assert torch.equal(
            compiled(floats(blurred[:count]), floats(photos[:count])), 2 * expected[:count]
        )
    assert compiled(floats(blurred) * 255, floats(photos)).isnan().all()


def test_empty_batches(reward):
    for empty in [], torch.empty(0, 3, 256, 256), np.empty((0, 9, 9, 3), np.uint8):
        scores = reward(empty, empty)
        assert scores.shape == (0,) and scores.dtype == torch.float32
        assert reward(empty, reward.tokenize(empty)).shape == (0,)


def test_signature_names_every_setting(reward):
    settings = [
        {},
        {"beta": 0.5},
        {"tf": "count"},
        {"size": 128},
        {"size": (128, 64)},
        {"precision": "bf16"},
    ]
    signatures = [
        cige.Reward(reward.tokenizer, reward.index, **each).signature for each in settings
    ]
    assert len(set(signatures)) == len(settings) and "resize:128x64" in signatures[4]
    assert cige.__version__ in signatures[0] and "unbound" not in signatures[0]
    assert (
        "unbound"
        in cige.Reward(reward.tokenizer, cige.Index.build([torch.zeros(2, 2, 2).long()])).signature
    )


def test_bf16_stays_close_and_leaves_the_integer_encoder_alone(blurred, photos, expected):
    rough, fine = (cige.Reward("vqvae", precision=name) for name in ("bf16", "fp32"))
    assert 0 < (rough(blurred, photos) - fine(blurred, photos)).abs().max() < 0.03
    assert torch.equal(cige.Reward(precision="bf16")(blurred, photos), expected)


@pytest.mark.parametrize("name", ["perceptual", "vqvae"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_images_of_the_grids_size_are_not_taken_for_tokens(photos, name, dtype):
    reward = cige.Reward(name)
    small = torch.from_numpy(photos[:, ::8, ::8]).permute(0, 3, 1, 2)
    wide = small.to(dtype)
    for generated, reference in (
        (small, wide),
        (photos, wide.numpy()),
        (small, list(wide)),
        (small, wide[:, 0]),
        (small, wide[:, :1]),
    ):
        with pytest.raises(ValueError, match="those of 32x32 px images; convert images to uint8"):
            reward(generated, reference)
    tokens = reward.tokenize(small)
    assert reward(small, torch.stack([tokens] * 3, 1)).tolist() == [1] * 4


def test_unit_floats_under_a_range_of_bytes_are_an_error(reward, photos, blurred, expected):
    wide = cige.Reward(reward.tokenizer, reward.index, value_range=(0, 255))
    unit = floats(photos)
    for call in (
        lambda: wide(unit, photos),
        lambda: wide(photos, list(2 * unit - 1)),
        lambda: wide.tokenize(unit),
    ):
        with pytest.raises(ValueError, match=r"between about -1 and 1.*\(0, 255\)"):
            call()
    assert torch.equal(wide(255 * floats(blurred), 255 * unit), expected)
    assert wide(0 * unit, 255 * unit).max() < 0.3


def test_a_folder_with_a_shipped_tokenizers_name_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cige.load_tokenizer("perceptual").save("vqvae")
    with pytest.raises(ValueError, match="pass './vqvae'"):
        cige.load_tokenizer("vqvae")
    assert cige.load_tokenizer("./vqvae").hash == cige.load_tokenizer("bundled").hash


@pytest.mark.parametrize("side", [256, 100])
@pytest.mark.parametrize("name", ["generated", "reference"])
@pytest.mark.parametrize(
    "bad, message",
    [(math.nan, "NaN"), (math.inf, "infinity"), (-0.26, "value_range"), (255, "value_range")],
)
def test_one_bad_pixel(reward, photos, name, bad, message, side):
    images = {key: floats(photos[:2, :side, :side]) for key in ("generated", "reference")}
    images[name][1, 2, -1, 0] = bad
    assert cige.Reward(reward.tokenizer, reward.index, check=False)(**images).isnan().tolist() == [
        False,
        True,
    ]
    with pytest.raises(ValueError, match=rf"{name}\[1\].*{message}"):
        reward(**images)
    with pytest.raises(ValueError, match=message):
        reward.tokenize(list(images[name]))


IMAGES = torch.zeros(2, 3, 8, 8)


@pytest.mark.parametrize(
    "generated, reference, error, message",
    [
        (IMAGES, IMAGES[:1], ValueError, "unequal batch sizes"),
        (IMAGES[0], IMAGES, ValueError, "batch dimension"),
        (IMAGES[..., :3], IMAGES, ValueError, "ambiguous"),
        (IMAGES[:, :2], IMAGES, ValueError, "channels"),
        (IMAGES[:, :, :0], IMAGES, ValueError, "no pixels"),
        (IMAGES.long(), IMAGES, TypeError, "generated must hold uint8"),
        (IMAGES.to("meta"), IMAGES, TypeError, "holds data"),
        ("photo.png", IMAGES, TypeError, "list of PIL images or paths"),
        ([None, None], IMAGES, TypeError, r"generated\[0\]"),
        (["missing.png"], IMAGES[:1], ValueError, "missing.png"),
        (IMAGES, IMAGES.long(), ValueError, "read as tokens"),
        (IMAGES, torch.full((2, 32, 32), 8192), ValueError, "reference holds the token id 8192"),
        (IMAGES, [[IMAGES[0]], []], ValueError, r"reference\[1\] is empty"),
    ],
)
def test_bad_input(reward, generated, reference, error, message):
    with pytest.raises(error, match=message):
        reward(generated, reference)


@pytest.mark.parametrize(
    "name, value",
    [
        ("beta", 1),
        ("tf", "raw"),
        ("value_range", (1, 0)),
        ("value_range", 255),
        ("backend", "gpu"),
        ("size", 100),
        ("size", 8),
        ("precision", "fp8"),
        ("tokenizer", "nowhere"),
        ("tokenizer", 3),
        ("index", 3),
    ],
)
def test_bad_settings(reward, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        cige.Reward(**{"tokenizer": reward.tokenizer, name: value})


def test_a_back_end_that_cannot_run_is_an_error_and_imports_stay_light():
    script = """
import os, sys, torch, pytest
os.environ.pop("TRITON_INTERPRET", None)
sys.modules["cige_fast._C"] = None
before = set(sys.modules)
import cige_fast as cige
assert not {"triton", "transformers", "skimage", "numba"} & (set(sys.modules) - before)
with pytest.warns(UserWarning, match="slow reference"):
    codebook = cige.Codebook(torch.eye(2))
assert codebook.lookup(torch.eye(2)).tolist() == [0, 1]
for name in "cpp", "triton":
    with pytest.raises(ValueError, match=f"backend '{name}'"):
        codebook.lookup(torch.eye(2), name)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_tokens_score_as_their_images_do(photos):
    reward = cige.Reward(tf="log", beta=0.5)
    ours, theirs = reward.tokenize(photos), reward.tokenize(photos[::-1])
    assert torch.equal(reward.score_tokens(ours, theirs), reward(photos, photos[::-1]))
    with pytest.raises(ValueError, match="out of range"):
        reward.score_tokens(-1 - ours, theirs)
