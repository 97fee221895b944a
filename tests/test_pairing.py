"""Which references each generated image gets."""

from pathlib import Path

import numpy as np
import pytest

from cige_fast.data.sources import pair_sources, pair_with_keys, read_pairs, read_source
from cige_fast.data.sources.names import match_names


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(root, names):
    for name in names.split():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()
    return read_source(root)


def listing(path, header, rows, **options):
    """A manifest whose rows start with their images, which are made."""
    for row in rows:
        Path(row.partition(",")[0]).touch()
    Path(path).write_text("\n".join([header, *rows]), "utf-8")
    return read_source(path, **options)


def partners(pairing):
    return {pair.name: " ".join(image.stem for image in pair.references) for pair in pairing.pairs}


@pytest.mark.parametrize(
    "ours, theirs, rule",
    [
        ("b a", "b a", "by name"),
        ("out/b out/a", "photos/b photos/a", "different folders"),
        ("00007 00010", "7 10", "leading zeros"),
        ("bird_x4_SwinIR baby_x4_SwinIR", "bird baby", "*_x4_SwinIR with *"),
        ("birdx4_SwinIR boxx4_SwinIR", "bird box", "*x4_SwinIR with *"),
        ("img1-out img10-out", "img1 img10", "img*-out with img*"),
        ("img_001_SRF_4_SR img_002_SRF_4_SR", "img_001_SRF_4_HR img_002_SRF_4_HR", "_SRF_4_HR"),
        ("sample_07 sample_08", "7 8", "sample_* with *"),
        ("a/1_out b/1_out", "a/1 b/1", "suffix"),
        ("bird/bird_x2 baby/baby_x2", "bird baby", "suffix"),
        ("bird_x4 bird_x4_x4", "bird bird_x4", "suffix"),
        ("bird_x4_SwinIR baby-out bird_2_out", "bird baby bird_2", "bird_x4_SwinIR with bird"),
        ("bird-out", "bird", "suffix"),
        ("bird baby", "bird_31.2dB baby_35.1dB", "suffix"),
    ],
)
def test_names_pair_as_tools_write_them(ours, theirs, rule):
    match = match_names(ours.split(), theirs.split()[::-1])
    assert match.partners == list(range(len(ours.split())))[::-1] and rule in match.rule


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("img10", "img1"),
        ("img10 img20", "img1 img2"),
        ("img10_out img2_out", "img1 img2"),
        ("img1_a img1_b", "img10_a img10_b"),
        ("birds_out cats_out", "bird cat"),
        ("cat bat", "car bar"),
        ("cat", "dog"),
        ("bird_a bird_b", "bird baby"),
        ("01 1", "1 2"),
        ("1 2", "0 1"),
        ("cats/1 dogs/2", "dogs/1 cats/2"),
    ],
)
def test_doubtful_names_do_not_pair(ours, theirs):
    assert match_names(ours.split(), theirs.split()) is None


@pytest.mark.parametrize("suffix", ["-out", "_x4_SwinIR", ".sr", "_1"])
def test_a_suffix_never_changes_who_pairs_with_whom(suffix):
    words = ["a", "ab", "b", "1", "10", "a1", "a10"]
    pool = words + [f"{first}_{second}" for first in words for second in words]
    rng = np.random.default_rng(0)
    for count in rng.integers(1, 12, 200):
        names = rng.choice(pool, count, replace=False).tolist()
        match = match_names([name + suffix for name in names], names)
        # "_1" may turn one name into another, and then no pairing is better than a guess.
        in_doubt = match is None and any(name + suffix in names for name in names)
        assert in_doubt or match.partners == list(range(count)), names


def test_folders_and_two_files():
    ours = folder("a", "1.png x.y.JPG sub/1.webp cafe\u0301.png")
    theirs = folder("b", "1.jpeg x.y.png sub/1.png caf\u00e9.png")
    pairing = pair_sources(ours, theirs)
    assert [pair.name for pair in pairing.pairs] == ["1", "caf\u00e9", "sub/1", "x.y"]
    assert pairing.pairs[2].references == (Path("b/sub/1.png"),)
    assert (pairing.rule, pairing.grouped) == ("by name", False)
    assert partners(pair_sources(read_source("a/1.png"), read_source("b/x.y.png"))) == {"1": "x.y"}


@pytest.mark.parametrize(
    "ours, theirs, message",
    [
        ("1.png", "1.png 2.png", "unpaired.*2.png"),
        ("1.png 1.jpg", "1.png", "1.jpg and .*1.png"),
        ("cat_0.png cat_1.png", "cat.png", "unpaired.*cat_0.png"),
        ("1.txt", "1.png", "no images in"),
        ("1.png", "", "no such file"),
    ],
)
def test_pairing_errors(ours, theirs, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pair_sources(folder("a", ours), folder("b", theirs))


def test_numbers_pair_with_rows_and_ids():
    ours = folder("a", "00000.png 00001.png 00002.png")
    np.savez("b.npz", np.zeros((3, 1, 1, 3), np.uint8))
    pairs = pair_sources(ours, read_source("b.npz")).pairs
    assert [str(pair.references[0]) for pair in pairs] == ["b.npz:0", "b.npz:1", "b.npz:2"]
    pairing = pair_sources(ours, listing("rows.csv", "image", ["z.png", "x.png", "y.png"]))
    assert list(partners(pairing).values()) == ["z", "x", "y"] and "rows" in pairing.rule
    with_ids = listing("ids.csv", "image,id", ["z.png,2", "x.png,0", "y.png,1"])
    assert list(partners(pair_sources(ours, with_ids)).values()) == ["x", "y", "z"]
    with pytest.raises(ValueError, match="unpaired"):
        pair_sources(ours, listing("gap.csv", "image", ["0.png", "1.png", "5.png"]))


def test_several_samples_and_references_a_prompt():
    ours = listing("s.csv", "image,prompt", ["s0.png,a cat", "s1.png,a dog", "s2.png,a  cat"])
    rows = ["r0.png,a dog", "r1.png,a cat", "r2.png,a cat", "r3.png,a bird"]
    pairing = pair_sources(ours, listing("r.csv", "image,text", rows))
    assert partners(pairing) == {"s0": "r1 r2", "s1": "r0", "s2": "r1 r2"}
    assert [pair.group for pair in pairing.pairs] == ["a cat", "a dog", "a cat"]
    assert pairing.grouped and "1 of the references' 3 prompts" in pairing.rule
    assert partners(pairing.without({Path("r0.png"), Path("r1.png"), Path("s0.png")})) == {
        "s2": "r2"
    }
    # The names would pair, but the prompts are what the files were written for.
    with pytest.raises(ValueError, match=r"s1.png \('a dog'\)"):
        pair_sources(ours, listing("r.csv", "image,prompt", ["r0.png,a cat", *rows[1:3]]))


def test_prompts_overrule_ids_that_only_count_rows():
    header = "image,id,prompt"
    ours = listing("s.csv", header, ["s0.png,0,a cat", "s1.png,1,a dog"])
    theirs = listing("r.csv", header, ["r0.png,0,a dog", "r1.png,1,a cat"])
    assert partners(pair_sources(ours, theirs)) == {"s0": "r1", "s1": "r0"}
    chosen = [read_source(path, key="id") for path in ("s.csv", "r.csv")]
    assert partners(pair_sources(*chosen)) == {"0": "r0", "1": "r1"}


def test_image_folders_with_one_caption_pair_by_name():
    for root in "ab":
        folder(root, "1.png 2.png")
        Path(root, "metadata.csv").write_text("file_name,text\n1.png,a dog\n2.png,a dog")
    assert partners(pair_sources(read_source("a"), read_source("b"))) == {"1": "1", "2": "2"}
    chosen = [read_source(root, key="caption") for root in "ab"]
    assert partners(pair_sources(*chosen)) == {"1": "1 2", "2": "1 2"}


def test_a_subfolder_for_each_prompt():
    ours = folder("a", "cat/0.png cat/1.png dog/0.png")
    theirs = listing("r.csv", "image,prompt", ["r0.png,dog", "r1.png,cat"])
    assert partners(pair_sources(ours, theirs)) == {"cat/0": "r1", "cat/1": "r1", "dog/0": "r0"}


def test_keys_match_however_they_were_saved():
    ours = listing("s.csv", "image,key", ["s0.png,12.0", "s1.png,a\u00a0cat"])
    theirs = listing("r.csv", "image,key", ["r0.png,a cat", "r1.png,12"])
    assert partners(pair_sources(ours, theirs)) == {"12": "r1", "a cat": "r0"}


def test_a_blank_key_is_named():
    ours = listing("s.csv", "image,prompt", ["s0.png,a cat", "s1.png,"])
    with pytest.raises(ValueError, match="line 3: prompt must be a text"):
        pair_sources(ours, listing("r.csv", "image,prompt", ["r0.png,a cat", "r1.png,a dog"]))


def test_the_keys_of_a_bank():
    ours = listing("s.csv", "image,id,prompt", ["s0.png,0,a cat", "s1.png,1,a cat"])
    pairing = pair_with_keys(ours, ["a dog", "a cat ", "a cat "])
    assert [(pair.name, pair.group) for pair in pairing.pairs] == [
        ("s0", "a cat "),
        ("s1", "a cat "),
    ]
    assert pairing.grouped and pairing.rule == "by prompt"
    pairing = pair_with_keys(folder("a", "bird_x4.png baby_x4.png"), ["bird.jpg", "baby.jpg"])
    assert [pair.group for pair in pairing.pairs] == ["baby.jpg", "bird.jpg"]
    with pytest.raises(ValueError, match="the column 'id', and the bank has no key '0', '1'"):
        pair_with_keys(ours, ["a dog"])


def test_listed_pairs_are_grouped_by_prompt():
    folder(".", "a.png b.png r.png")
    Path("pairs.csv").write_text("generated,reference,prompt\na.png,r.png,cat\nb.png,r.png,cat")
    pairing = read_pairs("pairs.csv")
    assert pairing.grouped and [pair.group for pair in pairing.pairs] == ["cat", "cat"]
