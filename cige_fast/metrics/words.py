"""What an English caption says of COCO's objects, their numbers and their positions."""

import re
from collections import Counter
from collections.abc import Iterator


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each class by its name in COCO, then other words for it. Plurals are derived.
_CLASSES = """
person man woman boy girl child kid guy lady baby toddler human adult
bicycle; car taxi; motorcycle motorbike motor_bike motor_cycle dirt_bike moped
airplane plane aeroplane jet airliner jetliner aircraft; bus; train locomotive; truck firetruck
boat sailboat ship; traffic_light traffic_signal stop_light stoplight; fire_hydrant hydrant
stop_sign; parking_meter; bench; bird pigeon seagull duck parrot; cat kitten kitty; dog puppy
horse pony; sheep lamb; cow cattle; elephant; bear; zebra; giraffe; backpack back_pack
umbrella parasol; handbag purse; tie necktie; suitcase luggage; frisbee; skis; snowboard
sports_ball ball; kite; baseball_bat; baseball_glove mitt; skateboard skate_board
surfboard surf_board; tennis_racket racket racquet; bottle; wine_glass; cup mug; fork; knife
spoon; bowl; banana; apple; sandwich; orange; broccoli; carrot; hot_dog hotdog; pizza
donut doughnut; cake; chair; couch sofa; potted_plant houseplant; bed; dining_table table desk
toilet; tv television monitor; laptop; mouse; remote remote_control; keyboard
cell_phone cellphone smartphone mobile_phone; microwave microwave_oven; oven stove
toaster toaster_oven; sink; refrigerator fridge; book; clock; vase; scissors
teddy_bear stuffed_bear teddy; hair_drier hair_dryer hairdryer; toothbrush tooth_brush
"""
_PLURALS = {
    "person": "people", "man": "men", "woman": "women", "child": "children", "knife": "knives",
    "mouse": "mice", "sheep": "sheep", "aircraft": "aircraft",
}  # fmt: skip
# After a class's word, one of these names something else: a train station, a toilet seat.
_OTHER_THINGS = _words("""
    station stop track yard platform terminal lane rack paper brush seat lid roll tower room
    sheet park food pad cloth stand shelf case field game juice pie shop store wash engine wing
    cutter box opener cap lamp top area trail tunnel
""")
_NOT_THE_THING = frozenset(("toy", "stuffed", "no", "without"))
_NUMBERS = {
    "a": 1, "an": 1, "single": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6,
    "seven": 7, "eight": 8, "nine": 9, "ten": 10, "eleven": 11, "twelve": 12,
}  # fmt: skip
# A number does not reach past one of these to a later noun, and "orange" before one is a fruit.
_LINKS = _words("""
    of and or with in on at to by for from near next under over behind beside into that the is
    are has have his her its their some few several many couple dozen hundred other sits sitting
    , .
""")
_OPPOSITES = {
    "above": "below", "below": "above", "left": "right", "right": "left", "inside": "outside",
    "outside": "inside", "behind": "in front of", "in front of": "behind", "on top of": "under",
    "under": "on top of", "on": "under", "near": "far from", "far from": "near",
    "between": "beside", "bottom": "top",
}  # fmt: skip
_POSITION = re.compile(
    rf"(?<![\w-])({'|'.join(sorted(_OPPOSITES, key=len, reverse=True))})(?![\w-])", re.IGNORECASE
)


def _plural(word: str) -> str:
    if word.endswith("y") and word[-2] not in "aeiou":
        return word[:-1] + "ies"
    return _PLURALS.get(word, word + ("es" if word.endswith(("s", "ch", "sh", "x")) else "s"))


def _vocabulary() -> dict[tuple[str, ...], tuple[str, set[bool]]]:
    """Each phrase's class, and whether it can be plural, singular or both."""
    phrases: dict[tuple[str, ...], tuple[str, set[bool]]] = {}
    for entry in re.split("[;\n]", _CLASSES.strip()):
        names = [name.split("_") for name in entry.split()]
        for *start, last in names:
            for word, plural in (last, False), (_plural(last), True):
                phrases.setdefault((*start, word), (" ".join(names[0]), set()))[1].add(plural)
    return phrases


_PHRASES = _vocabulary()
CLASSES = frozenset(name for name, _ in _PHRASES.values())


def class_of(label: str) -> str | None:
    """COCO's name for a detector's or a user's label."""
    words = tuple(re.findall("[a-z]+", label.lower()))
    joined = {"pottedplant": "potted plant", "diningtable": "dining table", "tvmonitor": "tv"}
    return _PHRASES[words][0] if words in _PHRASES else joined.get("".join(words))


def _mentions(caption: str) -> Iterator[tuple[str, int | None]]:
    """Each class that is named, with its number if one is given."""
    words, start, end = [*re.findall(r"\w+|[,.]", caption.lower()), ".", "."], 0, 0
    while start < len(words) - 2:
        size = next((n for n in (2, 1) if tuple(words[start : start + n]) in _PHRASES), 0)
        if not size:
            start += 1
            continue
        name, forms = _PHRASES[tuple(words[start : start + size])]
        word, before, after = words[start + size - 1], words[start - 1], words[start + size]
        modifies = False in forms and (
            after.removesuffix("s") in _OTHER_THINGS
            or ((after,) in _PHRASES and (after == "bowl" or word in ("baby", "adult", "orange")))
        )
        colour = word == "orange" and (
            before not in _NUMBERS or after not in _LINKS or after in ("and", ",")
        )
        if (word, after) == ("toilet", "bowl"):
            modifies, size = False, 2
        if not (modifies or colour or before in _NOT_THE_THING):
            yield name, _number(words[max(end, start - 4) : start], forms)
            end = start + size
        start += size


def _number(before: list[str], forms: set[bool]) -> int | None:
    for word in reversed(before):
        number = int(word) if word.isdecimal() and len(word) < 3 else _NUMBERS.get(word)
        if number is not None:
            return number if (number != 1) in forms else None
        if word in _LINKS or word.endswith("ing"):
            break
    return None


def named_classes(caption: str) -> set[str]:
    return {name for name, _ in _mentions(caption)}


def stated_counts(caption: str) -> dict[str, int]:
    """The classes whose every mention has a number: "a man and two boys" is 3 of person."""
    totals, vague = Counter[str](), set()
    for name, number in _mentions(caption):
        totals[name] += number or 0
        if number is None:
            vague.add(name)
    return {name: total for name, total in totals.items() if name not in vague}


def swapped_positions(caption: str) -> dict[str, str]:
    """For each position word, the caption with that word's first use turned to its opposite."""
    swapped: dict[str, str] = {}
    caption = " ".join(caption.split())
    for found in _POSITION.finditer(caption):
        word = found[1].casefold()
        if word in _OPPOSITES:
            swapped.setdefault(
                word, caption[: found.start()] + _OPPOSITES[word] + caption[found.end() :]
            )
    return swapped
