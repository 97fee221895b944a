"""The rules that say which references each generated image is scored against."""

import dataclasses
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cige_fast.data.files import EXTENSIONS, as_spelled_on_disk
from cige_fast.data.sources import manifest, names
from cige_fast.data.sources.entries import BY_NAME, Entry, Item, Source, comparable
from cige_fast.data.sources.pairs import Pair, Pairing

_SHOWN = 5  # of the images or keys that an error is about


class _Lookup(NamedTuple):
    """What a rule files each image under, and that as a phrase."""

    labels: Callable[[Entry], Sequence[str]]
    phrase: str
    is_prompt: bool = False


class _Group(NamedTuple):
    """The references under one key."""

    key: str
    references: tuple[Item, ...] = ()


_NAME = _Lookup(lambda entry: [entry.name], "name")
_FOLDER = _Lookup(lambda entry: [posixpath.dirname(entry.name)], "folder")
_PROMPT = _Lookup(lambda entry: entry.captions, "prompt", is_prompt=True)


def pair_sources(generated: Source, reference: Source) -> Pairing:
    """Pairs two sources by the first rule that leaves no image in doubt.

    The rules are: equal keys or names, equal prompts, and names that match one to one. Two image
    files always pair. Only the references of a prompt may go unused.
    """
    if _is_one_file(generated) and _is_one_file(reference):
        return _one_each(generated, reference.entries, "as the two files given")
    sides = generated, reference
    for side in sides:
        if side.key_was_chosen:
            side.check_keys()

    by_key = None
    if all(map(_is_fully_keyed, sides)):
        by_key = _by_lookups(generated, _own_lookup(generated), reference, _own_lookup(reference))

    # Two sources' ids or names may be equal only because both count from 0. Their prompts tell.
    has_prompts = all(_is_captioned(side) and not side.key_was_chosen for side in sides)
    if has_prompts and not (by_key and _prompts_agree(by_key, generated, reference)):
        by_key = _by_lookups(generated, _PROMPT, reference, _PROMPT) or by_key
    if by_key:
        return by_key

    if not all(map(_has_keys, sides)):
        pairing = _by_folder(generated, reference) or _by_names(generated, reference)
        if pairing and (not has_prompts or _prompts_agree(pairing, generated, reference)):
            return pairing
    for side in filter(_has_keys, sides):
        side.check_keys()
    raise _unpaired(generated, reference, has_prompts)


def pair_with_keys(generated: Source, keys: Iterable[str]) -> Pairing:
    """Finds each generated image's key among those of a bank, which may have more."""
    distinct = list(dict.fromkeys(keys))
    groups = {comparable(key): _Group(key) for key in distinct}
    groups |= {key: _Group(key) for key in distinct}
    lookups = [_key_lookup(generated)]
    if generated.key_was_chosen:
        generated.check_keys()
    elif generated.key_problem:
        lookups = [_PROMPT, _NAME, _FOLDER]
    else:
        lookups += [_PROMPT, _NAME, _FOLDER]
    for lookup in lookups:
        if pairs := _looked_up(generated, lookup, groups):
            grouped = lookup.is_prompt or _count_groups(pairs) < len(pairs)
            return Pairing(pairs, f"by {lookup.phrase}", grouped)

    ours = [entry.name for entry in generated.entries]
    theirs = [_without_extension(key) for key in distinct]
    if not _has_keys(generated) and (match := names.match_names(ours, theirs)):
        pairs = [
            Pair(entry.name, entry.item, (), distinct[partner])
            for entry, partner in zip(generated.entries, match.partners, strict=True)
        ]
        return Pairing(pairs, match.rule)
    generated.check_keys()
    wanted = dict.fromkeys(key for entry in generated.entries for key in entry.keys)
    lacking = [repr(key) for key in wanted if comparable(key) not in groups]
    raise ValueError(
        f"{generated} is keyed by {generated.keyed_by}, and the bank has no key {_some(lacking)}; "
        f"its keys look like {distinct[0]!r}; --key chooses another column"
    )


def _has_keys(source: Source) -> bool:
    """Whether its keys were written or chosen for pairing. Other sources pair by name first."""
    if source.key_was_chosen:
        return source.key_field != BY_NAME
    return source.is_manifest and source.key_field not in manifest.IMAGE


def _is_fully_keyed(source: Source) -> bool:
    if _has_keys(source):
        return source.key_problem is None
    return len({entry.name for entry in source.entries}) == len(source)


def _is_captioned(source: Source) -> bool:
    return all(entry.captions for entry in source.entries)


def _is_one_file(source: Source) -> bool:
    return len(source) == 1 and source.items == [as_spelled_on_disk(Path(source.path))]


def _key_lookup(source: Source) -> _Lookup:
    return _Lookup(lambda entry: entry.keys, source.keyed_by, source.key_field in manifest.CAPTION)


def _own_lookup(source: Source) -> _Lookup:
    return _key_lookup(source) if _has_keys(source) else _NAME


def _rule(ours: _Lookup, theirs: _Lookup) -> str:
    if ours.phrase == theirs.phrase:
        return f"by {ours.phrase}"
    return f"by {ours.phrase}, with {theirs.phrase} of the references"


def _without_extension(key: str) -> str:
    stem, extension = os.path.splitext(key)
    return stem if extension.lower() in EXTENSIONS else key


def _count_groups(pairs: Sequence[Pair]) -> int:
    return len({pair.group for pair in pairs})


def _groups(source: Source, lookup: _Lookup) -> dict[str, _Group]:
    """The images under each label. Keys and prompts are filed in their `comparable` form."""
    members: dict[str, dict[Item, None]] = {}
    for entry in source.entries:
        for label in lookup.labels(entry):
            key = label if lookup is _NAME else comparable(label)
            members.setdefault(key, {})[entry.item] = None
    return {key: _Group(key, tuple(items)) for key, items in members.items()}


def _looked_up(
    generated: Source, lookup: _Lookup, groups: Mapping[str, _Group]
) -> list[Pair] | None:
    """A pair for each label of each image, if all of those have a group."""
    pairs = []
    for entry in generated.entries:
        own = {}
        for label in lookup.labels(entry):
            group = groups.get(label) or groups.get(comparable(label))
            if group is None:
                return None
            own[group.key] = group
        if not own:
            return None
        for key, references in own.values():
            name = entry.name if len(own) == 1 else f"{entry.name} ({key})"
            pairs.append(Pair(name, entry.item, references, key))
    is_by_own_keys = _has_keys(generated) and lookup.phrase == generated.keyed_by
    if generated.is_manifest and is_by_own_keys and _count_groups(pairs) == len(pairs):
        return [dataclasses.replace(pair, name=pair.group) for pair in pairs]
    generated.by_name()
    return pairs


def _by_lookups(
    generated: Source, ours: _Lookup, reference: Source, theirs: _Lookup
) -> Pairing | None:
    groups = _groups(reference, theirs)
    pairs = _looked_up(generated, ours, groups)
    if pairs is None:
        return None
    rule = _rule(ours, theirs)
    if unused := len(groups) - _count_groups(pairs):
        if not theirs.is_prompt:
            return None
        rule += f"; {unused} of the references' {len(groups)} prompts have no sample"
    return Pairing(pairs, rule, grouped=theirs.is_prompt or _count_groups(pairs) < len(pairs))


def _prompts_agree(pairing: Pairing, generated: Source, reference: Source) -> bool:
    """Whether each image has a caption in common with the references that it was paired with."""
    ours = {entry.item: entry.captions for entry in generated.entries}
    theirs = {entry.item: entry.captions for entry in reference.entries}
    of_group: dict[str, set[str]] = {}
    for pair in pairing.pairs:
        if pair.group not in of_group:
            texts = (text for image in pair.references for text in theirs[image])
            of_group[pair.group] = set(map(comparable, texts))
        if of_group[pair.group].isdisjoint(map(comparable, ours[pair.generated])):
            return False
    return True


def _by_folder(generated: Source, reference: Source) -> Pairing | None:
    """Samples that lie in a subfolder for each of the references' keys."""
    if not _has_keys(reference) or reference.key_problem:
        return None
    return _by_lookups(generated, _FOLDER, reference, _key_lookup(reference))


class _Spelling(NamedTuple):
    """What a source's images may be called on the other side, and a note for the rule."""

    names: list[str]
    note: str = ""


def _by_names(generated: Source, reference: Source) -> Pairing | None:
    """One reference for each image: by their names, or a name with the other's key or row."""
    generated.by_name()
    reference.by_name()
    if len(generated) != len(reference):
        return None
    their_spellings = _spellings(reference, generated)
    for ours in _spellings(generated, reference):
        for theirs in their_spellings:
            if ours.note and theirs.note:
                continue
            if match := names.match_names(ours.names, theirs.names):
                partners = [reference.entries[place] for place in match.partners]
                return _one_each(generated, partners, match.rule + ours.note + theirs.note)
    return None


def _spellings(source: Source, other: Source) -> list[_Spelling]:
    """Its keys, its names and its rows, in the order of their trustworthiness."""
    spellings = []
    keys = [key for entry in source.entries for key in entry.keys]
    is_keyed = _has_keys(source) or source.key_field in ("key", "id")
    if is_keyed and len(keys) == len(source) and not source.key_problem:
        spellings.append(_Spelling(keys, f", taking {source.keyed_by} of {source} as its names"))
    if source.key_was_chosen and _has_keys(source):
        return spellings
    spellings.append(_Spelling([entry.name for entry in source.entries]))

    # Where some names or keys are equal, the others are missing files, and not numbers of rows.
    known = [name for spelling in spellings for name in spelling.names]
    ours = {names.plain(posixpath.basename(name)) for name in known}
    theirs = {names.plain(posixpath.basename(entry.name)) for entry in other.entries}
    if source.is_table and ours.isdisjoint(theirs):
        rows = [str(row) for row in range(len(source))]
        spellings.append(_Spelling(rows, f", taking the rows of {source}, from 0, as its names"))
    return spellings


def _one_each(generated: Source, partners: Sequence[Entry], rule: str) -> Pairing:
    pairs = [
        Pair(entry.name, entry.item, (partner.item,), partner.name)
        for entry, partner in zip(generated.entries, partners, strict=True)
    ]
    return Pairing(pairs, rule)


def _some(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _SHOWN} more" if len(texts) > _SHOWN else ""
    return ", ".join(texts[:_SHOWN]) + more


def _unpaired(generated: Source, reference: Source, by_prompt: bool) -> ValueError:
    """The error that names the images without a partner, under the likeliest rule."""
    ours = _PROMPT if by_prompt else _own_lookup(generated)
    theirs = _PROMPT if by_prompt else _own_lookup(reference)
    left = _groups(generated, ours)
    right = _groups(reference, theirs)
    lone = [group for key, group in left.items() if key not in right]
    if not theirs.is_prompt:
        lone += [group for key, group in right.items() if key not in left]
    if ours is _NAME and theirs is _NAME:
        shown = [str(group.references[0]) for group in lone]
    else:
        shown = [f"{group.references[0]} ({group.key!r})" for group in lone]
    return ValueError(
        f"unpaired {_rule(ours, theirs)}, with no partner on the other side: {_some(shown)}; nor "
        f"does another rule pair the {len(generated)} images of {generated} with the "
        f"{len(reference)} of {reference}. Give a manifest of pairs, or choose a key with --key"
    )
