"""Matching two lists of names one to one, across what tools add to a file's name."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_SCALE = re.compile(r"x[2348](?!\d)")  # super-resolution tools append it with no separator
_NUMBER = re.compile(r"[0-9]+")


class Match(NamedTuple):
    """For each of our names the position of its partner, and the rule as a phrase."""

    partners: list[int]
    rule: str


class _Cut(NamedTuple):
    """Names, as what they all begin and end with, and what lies between."""

    prefix: str
    suffix: str
    cores: list[str]


def match_names(ours: Sequence[str], theirs: Sequence[str]) -> Match | None:
    """The first rule under which every name has exactly one partner, if there is one."""
    if len(ours) != len(theirs):
        return None
    if partners := _one_to_one(ours, theirs):
        return Match(partners, "by name")
    ours = _without_shared_folder(ours)
    theirs = _without_shared_folder(theirs)
    if _is_flat(ours) or _is_flat(theirs):
        ours = [os.path.basename(name) for name in ours]
        theirs = [os.path.basename(name) for name in theirs]
    rules: list[Callable[[Sequence[str], Sequence[str]], Match | None]]
    rules = [_by_file_name, _by_number, _by_shared_affixes, _by_start, _by_their_start]
    return next(filter(None, (rule(ours, theirs) for rule in rules)), None)


def plain(name: str) -> str:
    """A name without the differences of case, and of zeros before its numbers."""
    return _NUMBER.sub(lambda number: number[0].lstrip("0") or "0", name.casefold())


def _one_to_one(ours: Sequence[str], theirs: Sequence[str]) -> list[int] | None:
    places = {name: place for place, name in enumerate(theirs)}
    partners = [places.get(name, -1) for name in ours]
    return partners if -1 not in partners and len(set(partners)) == len(theirs) else None


def _is_flat(names: Sequence[str]) -> bool:
    return not any("/" in name for name in names)


def _without_shared_folder(names: Sequence[str]) -> list[str]:
    length = os.path.commonprefix(list(names)).rfind("/") + 1
    return [name[length:] for name in names]


def _by_file_name(ours: Sequence[str], theirs: Sequence[str]) -> Match | None:
    partners = _one_to_one(ours, theirs)
    return Match(partners, "by name, in different folders") if partners else None


def _by_number(ours: Sequence[str], theirs: Sequence[str]) -> Match | None:
    partners = _one_to_one([plain(name) for name in ours], [plain(name) for name in theirs])
    return (
        Match(partners, "by name or number, ignoring leading zeros and case") if partners else None
    )


def _is_boundary(name: str, place: int) -> bool:
    """Whether cutting here leaves words and numbers whole, so that img1 is no part of img10."""
    around = name[max(0, place - 1) : place + 1]
    is_inside = len(around) == 2 and (around.isalpha() or around.isdigit())
    return not is_inside or _SCALE.match(name, place) is not None


def _cut(names: Sequence[str]) -> _Cut:
    stems = [os.path.basename(name) for name in names]
    start = len(os.path.commonprefix(stems))
    while start and not all(_is_boundary(stem, start) for stem in stems):
        start -= 1
    end = len(os.path.commonprefix([stem[start:][::-1] for stem in stems]))
    while end and not all(_is_boundary(stem, len(stem) - end) for stem in stems):
        end -= 1
    cores = [
        plain(name.removesuffix(stem) + stem[start : len(stem) - end])
        for name, stem in zip(names, stems, strict=True)
    ]
    return _Cut(stems[0][:start], stems[0][len(stems[0]) - end :], cores)


def _numbers_agree(one: str, other: str) -> bool:
    """False for such affixes as "img1_" and "img10_", whose numbers tell different images."""
    first = set(_NUMBER.findall(plain(one)))
    second = set(_NUMBER.findall(plain(other)))
    return first <= second or second <= first


def _by_shared_affixes(ours: Sequence[str], theirs: Sequence[str]) -> Match | None:
    """Each side adds its own prefix and suffix to all its names, as in bird_x4 and bird_HR."""
    if len(ours) < 2:  # all of a single name is shared
        return None
    left = _cut(ours)
    right = _cut(theirs)
    if not (
        _numbers_agree(left.prefix, right.prefix) and _numbers_agree(left.suffix, right.suffix)
    ):
        return None
    partners = _one_to_one(left.cores, right.cores)
    patterns = f"{left.prefix}*{left.suffix} with {right.prefix}*{right.suffix}"
    return Match(partners, f"by name, less a prefix or suffix: {patterns}") if partners else None


def _longest_starts(long: Sequence[str], short: Sequence[str]) -> list[int] | None:
    """Pairs each long name with the longest short one that it starts with, if that is one to one.

    No other pairing is then possible: it would give some name a shorter start, and so another
    name a longer one.
    """
    known = set(short)
    starts = []
    for name in long:
        ends = range(len(name), name.rfind("/") + 1, -1)
        found = (name[:end] for end in ends if name[:end] in known and _ends_a_part(name, end))
        if (start := next(found, None)) is None:
            return None
        starts.append(start)
    return _one_to_one(starts, short)


def _ends_a_part(name: str, end: int) -> bool:
    return not name[end : end + 1].isalnum() or _SCALE.match(name, end) is not None


def _by_start(ours: Sequence[str], theirs: Sequence[str]) -> Match | None:
    """The suffixes differ from name to name, as in bird_31.2dB and baby_35.1dB."""
    partners = _longest_starts(ours, theirs)
    if partners is None:
        return None
    return Match(partners, f"by name, less a suffix: {ours[0]} with {theirs[partners[0]]}")


def _by_their_start(ours: Sequence[str], theirs: Sequence[str]) -> Match | None:
    match = _by_start(theirs, ours)
    if match is None:
        return None
    partners = sorted(range(len(theirs)), key=match.partners.__getitem__)
    return Match(partners, match.rule)
