import os

import pytest
import safetensors.torch
import torch

import cige_fast as cige
from cige_fast.base import storage
from cige_fast.index import build
from cige_fast.ops.block_hash import block_hash
from cige_fast.tokenizers.vqvae import VQVAE
from tests import oracle
from tests.inputs import token_grids

GRIDS = token_grids(40, 6, 7, 5)


@pytest.fixture
def path(tmp_path):
    cige.Index.build([GRIDS]).save(tmp_path / "index.safetensors")
    return tmp_path / "index.safetensors"


@pytest.mark.parametrize("n", [1, 2, 3])
def test_counts_are_of_images_not_of_blocks(n):
    index = cige.Index.build(GRIDS.split(7), n)
    expected = {
        block_hash(torch.tensor(block).view(1, n, n), n, "reference").item(): count
        for block, count in oracle.corpus_counts(GRIDS, n).items()
        if count > 1
    }
    assert (
        dict(zip(index.table.keys.tolist(), index.table.counts.tolist(), strict=True)) == expected
    )
    assert (index.n, index.documents) == (n, 40)


def test_the_order_and_the_batches_do_not_matter(monkeypatch):
    whole = cige.Index.build([GRIDS])
    monkeypatch.setattr(build, "RUN_TOKENS", 200)
    monkeypatch.setattr(build, "MERGE_KEYS", 50)
    assert cige.Index.build(iter([GRIDS[:0], *GRIDS.flip(0).int().split(3)])).hash == whole.hash
    assert cige.Index.build([GRIDS[1:]]).hash != whole.hash


def test_round_trip(path, tmp_path):
    index, loaded = cige.Index.build([GRIDS]), cige.Index.load(path)
    assert loaded.hash == index.hash
    loaded = cige.Index.load(path, mapped=True)
    loaded.save(path)  # over the file that it is mapped from
    assert torch.equal(*(cige.score_tokens(GRIDS, GRIDS.flip(0), each) for each in (index, loaded)))
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_copying_over_an_open_index_changes_nothing(path, tmp_path):
    index = cige.Index.load(path)
    before = cige.score_tokens(GRIDS, GRIDS.flip(0), index)
    for contents in bytes(path.stat().st_size), b"":
        path.write_bytes(contents)
        assert torch.equal(cige.score_tokens(GRIDS, GRIDS.flip(0), index), before)


def test_an_index_with_no_repeated_block(tmp_path):
    grids = torch.arange(8).view(2, 2, 2)
    cige.Index.build([grids]).save(tmp_path / "empty")
    assert cige.score_tokens(grids, grids, cige.Index.load(tmp_path / "empty")).tolist() == [1, 1]


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    before = path.read_bytes()

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        cige.Index.build([GRIDS[:5]]).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_truncated_damaged_and_foreign_files(path):
    data = path.read_bytes()
    foreign = safetensors.torch.save({"keys": torch.zeros(3)})
    for content, message in [
        *((data[:size], "truncated") for size in (0, 5, 60, len(data) - 1)),
        (b"PK\x03\x04 a zip file", "not a cige_fast index"),
        (foreign, "not a cige_fast index"),
        (data[:-4] + bytes([data[-4] ^ 1]) + data[-3:], "damaged"),
        (data.replace(b'"format_version":"1"', b'"format_version":"9"'), "version 9"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            cige.Index.load(path)
    unsorted = {"keys": torch.tensor([2, 1]), "counts": torch.tensor([2, 2], dtype=torch.int32)}
    storage.save(path, "index", 1, unsorted, {"n": 2, "documents": 5})
    with pytest.raises(ValueError, match="ascend"):
        cige.Index.load(path)


def test_a_bound_index_refuses_other_tokenizers_and_larger_ids(tmp_path):
    reward = cige.Reward("vqvae")
    cige.Index.build([GRIDS], tokenizer=reward.tokenizer).save(tmp_path / "bound")
    weights = reward.tokenizer.weights
    other = VQVAE({**weights, "codebook": weights["codebook"].flip(0)})
    with pytest.raises(ValueError, match="built with tokenizer"):
        cige.Reward(other, tmp_path / "bound")
    with pytest.raises(ValueError, match="no index of its own"):
        cige.Reward(other)
    with pytest.raises(ValueError, match="8192"):
        cige.score_tokens(GRIDS + 8188, GRIDS, cige.Index.load(tmp_path / "bound"))
    with pytest.raises(ValueError, match="8192"):
        cige.Index.build([GRIDS + 8188], tokenizer=reward.tokenizer)


@pytest.mark.parametrize(
    "batches, n, message",
    [
        ([], 2, "two images"),
        ([GRIDS[:1]], 2, "two images"),
        ([GRIDS], 5, "n must"),
        (GRIDS, 2, "shape"),
        ([GRIDS[:, :2]], 3, "smaller than a block"),
        ([-GRIDS], 2, "out of range"),
    ],
)
def test_bad_corpora(batches, n, message):
    with pytest.raises(ValueError, match=message):
        cige.Index.build(batches, n)
