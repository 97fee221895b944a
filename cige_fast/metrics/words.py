"""What an English caption says of COCO's objects, their numbers and their positions."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass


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


@dataclass
class _Noun:
    """The class that a phrase names. A phrase such as "sheep" is both singular and plural."""

    name: str
    singular: bool = False
    plural: bool = False


def _vocabulary() -> dict[tuple[str, ...], _Noun]:
    nouns: dict[tuple[str, ...], _Noun] = {}
    for entry in re.split("[;\n]", _CLASSES.strip()):
        phrases = [phrase.split("_") for phrase in entry.split()]
        name = " ".join(phrases[0])
        for *start, last in phrases:
            nouns.setdefault((*start, last), _Noun(name)).singular = True
            nouns.setdefault((*start, _plural(last)), _Noun(name)).plural = True
    return nouns


_PHRASES = _vocabulary()
CLASSES = frozenset(noun.name for noun in _PHRASES.values())


def class_of(label: str) -> str | None:
    """COCO's name for a detector's or a user's label."""
    words = tuple(re.findall("[a-z]+", label.lower()))
    joined = {"pottedplant": "potted plant", "diningtable": "dining table", "tvmonitor": "tv"}
    return _PHRASES[words].name if words in _PHRASES else joined.get("".join(words))


def _mentions(caption: str) -> Iterator[tuple[str, int | None]]:
    """Each class that is named, with its number if one is given."""
    words = [*re.findall(r"\w+|[,.]", caption.lower()), ".", "."]
    start = 0
    last_end = 0  # of the mention before, whose number is its own
    while start < len(words) - 2:
        size = next((n for n in (2, 1) if tuple(words[start : start + n]) in _PHRASES), 0)
        if not size:
            start += 1
            continue
        noun = _PHRASES[tuple(words[start : start + size])]
        before = words[start - 1]
        word = words[start + size - 1]
        after = words[start + size]
        is_modifier = noun.singular and _modifies(word, after)
        if (word, after) == ("toilet", "bowl"):
            is_modifier = False
            size = 2
        if not (is_modifier or _is_colour(before, word, after) or before in _NOT_THE_THING):
            yield noun.name, _number(words[max(last_end, start - 4) : start], noun)
            last_end = start + size
        start += size


def _modifies(word: str, after: str) -> bool:
    """Whether a class's word only describes the next: a train station, a baby elephant."""
    if after.removesuffix("s") in _OTHER_THINGS:
        return True
    return (after,) in _PHRASES and (after == "bowl" or word in ("baby", "adult", "orange"))


def _is_colour(before: str, word: str, after: str) -> bool:
    is_counted_fruit = before in _NUMBERS and after in _LINKS and after not in ("and", ",")
    return word == "orange" and not is_counted_fruit


def _number(before: list[str], noun: _Noun) -> int | None:
    """The number among the words before a noun, if the noun's form goes with it."""
    for word in reversed(before):
        number = int(word) if word.isdecimal() and len(word) < 3 else _NUMBERS.get(word)
        if number is not None:
            fits = noun.singular if number == 1 else noun.plural
            return number if fits else None
        if word in _LINKS or word.endswith("ing"):
            break
    return None


def named_classes(caption: str) -> set[str]:
    """The classes of COCO that a caption names."""
    return {name for name, _ in _mentions(caption)}


def stated_counts(caption: str) -> dict[str, int]:
    """The classes whose every mention has a number: "a man and two boys" is 3 of person."""
    totals = Counter[str]()
    vague = set()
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
