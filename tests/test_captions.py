import json
from collections import Counter

import pytest

from cige_fast.data.sources import Entry
from cige_fast.metrics import objects, words
from cige_fast.metrics.captions import read_prompts


@pytest.mark.parametrize(
    "caption, classes, counts",
    [
        ("Two large dogs and a cat.", "dog,cat", {"dog": 2, "cat": 1}),
        ("A man and 3 boys eat hot dogs", "person,hot dog", {"person": 4}),
        ("a woman among people", "person", {}),
        ("A teddy bear at a train station", "teddy bear", {"teddy bear": 1}),
        ("A baby elephant near an orange bus", "elephant,bus", {"elephant": 1, "bus": 1}),
        ("An orange on a plate of oranges", "orange", {}),
        ("a herd of sheep, two knives", "sheep,knife", {"knife": 2}),
        ("A toy car and toilet paper, with no people", "", {}),
        ("a few birds on a toilet bowl", "bird,toilet", {"toilet": 1}),
        ("A cathedral", "", {}),
    ],
)
def test_what_a_caption_names_and_counts(caption, classes, counts):
    assert words.named_classes(caption) == set(filter(None, classes.split(",")))
    assert words.stated_counts(caption) == counts
    assert len(words.CLASSES) == 80


def test_position_words_are_swapped_one_at_a_time():
    assert words.swapped_positions("On top of a left-over onion, behind it") == {
        "on top of": "under a left-over onion, behind it",
        "behind": "On top of a left-over onion, in front of it",
    }


def test_an_image_with_no_detections_is_a_miss():
    wanted = [{"dog"}, {"dog", "cat"}, {"dog"}, set()]
    found = [Counter(dog=2), Counter(dog=1), Counter(), Counter(cat=1)]
    cases = objects.object_cases(wanted, found)
    assert [case.found for case in cases] == [True, False, True, False]
    assert objects.accuracy_by_class(cases) == pytest.approx({"dog": 200 / 3, "cat": 0})
    stated = [[{"dog": 2}], [{"dog": 4, "cat": 4}], [{"dog": 1}], []]
    assert objects.counting_errors(stated, found) == pytest.approx({0: 0, 1: 12.5**0.5, 2: 1})


def test_images_are_found_by_file_name_or_by_either_id(tmp_path):
    path = tmp_path / "captions.json"
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    notes = [
        {"id": id, "image_id": of, "caption": text}
        for id, of, text in ((2, 1, " x\n"), (7, 1, "y"), (8, 2, "z"))
    ]
    path.write_text(json.dumps({"images": images, "annotations": notes}), "utf-8-sig")

    def captions(*names):
        images = [Entry(tmp_path / f"{name}.png", name, (name,), ()) for name in names]
        prompts, pool = read_prompts(path, images)
        assert pool == ["x", "y", "z"]
        return [prompt.captions for prompt in prompts]

    assert captions("b", "sub/a") == captions("2", "001") == [["z"], ["x", "y"]]
    assert captions("8", "2") == [["z"], ["x"]]
    with pytest.raises(ValueError, match="image ids or caption ids"):
        captions("2")
    with pytest.raises(ValueError, match="c.png"):
        captions("a", "c")
