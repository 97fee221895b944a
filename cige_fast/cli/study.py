"""`cige study`."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType

from cige_fast.base.extras import require
from cige_fast.base.scalars import as_integer
from cige_fast.cli.common import make_backbone, make_reward
from cige_fast.cli.printing import as_json, print_table, remark
from cige_fast.data.batches import Unreadable, decoded
from cige_fast.data.sources import Item, Pairing, Source, pair_sources, read_source
from cige_fast.metrics.alignment import Clip
from cige_fast.metrics.backbones import Backbone
from cige_fast.metrics.captions import read_prompts, texts_of
from cige_fast.report import figures, outputs
from cige_fast.reward import Reward
from cige_fast.rl.data import Photos
from cige_fast.rl.evaluation import Evaluation
from cige_fast.rl.model import PIPELINE_FILE, Denoiser
from cige_fast.studies import correlation, disturbance, people, sample_size, sanity, settings
from cige_fast.studies.common import Results
from cige_fast.studies.judgements import read_sets

Measure = Callable[[argparse.Namespace, Reward], Results]


def run_people(args: argparse.Namespace) -> None:
    """`cige study people`."""
    _run(people, _people, args)


def run_sanity(args: argparse.Namespace) -> None:
    """`cige study sanity`."""
    _run(sanity, _sanity, args)


def run_disturbance(args: argparse.Namespace) -> None:
    """`cige study disturbance`."""
    _run(disturbance, _disturbance, args, figure=args.output)


def run_sample_size(args: argparse.Namespace) -> None:
    """`cige study sample-size`."""
    _run(sample_size, _sample_size, args, figure=args.output)


def run_correlation(args: argparse.Namespace) -> None:
    """`cige study correlation`."""
    _run(correlation, _correlation, args, figure=args.output)


def run_settings(args: argparse.Namespace) -> None:
    """`cige study settings`."""
    _run(settings, _settings, args, figure=args.output)


def _run(
    study: ModuleType, measure: Measure, args: argparse.Namespace, figure: Path | None = None
) -> None:
    if "seed" in args:
        as_integer(args.seed, "--seed", 0, 2**62)
    for module in "scipy", "matplotlib":  # fail now, and not after the work
        require(module, "metrics")
    with outputs.claim(figure, figures.PICTURE):
        reward = make_reward(args)
        results = measure(args, reward) | {"signature": reward.signature}
        if figure:
            figures.save_figure(study.draw(results), figure, reward.signature)
            remark(f"wrote {figure}")
    if args.json:
        print(as_json(results))
        return
    table = study.table(results)
    made_with = [results[name] for name in ("signature", "backbone", "clip") if results.get(name)]
    print_table(table.header, table.rows, args.format, [*table.notes, *made_with])


def _source(path: str, args: argparse.Namespace) -> Source:
    return read_source(path, key=args.key, image=args.image_field, missing_ok=args.skip_unreadable)


def _paired(generated: str, references: Source, args: argparse.Namespace) -> Pairing:
    pairing = pair_sources(_source(generated, args), references)
    remark(f"paired {generated} {pairing.rule}")
    return pairing


def _images_of(pairings: Iterable[Pairing]) -> list[Item]:
    pairs = (pair for pairing in pairings for pair in pairing.pairs)
    return [image for pair in pairs for image in (pair.generated, *pair.references)]


def _find_unreadable(images: Iterable[Item], args: argparse.Namespace) -> Unreadable:
    """Tries each image before the work starts, and fails unless the bad ones are to be skipped."""
    with Unreadable(skip=args.skip_unreadable) as unreadable:
        for _ in decoded(list(dict.fromkeys(images)), "reading", unreadable):
            pass
    return unreadable


def _optional_backbone(args: argparse.Namespace) -> Backbone | None:
    return None if args.cige_only else make_backbone(args)


def _people(args: argparse.Namespace, reward: Reward) -> Results:
    sets = read_sets(args.folders, missing_ok=args.skip_unreadable)
    unreadable = _find_unreadable((image for judged in sets for image in judged.images), args)
    readable = [judged.without(unreadable) for judged in sets]
    results = people.measure(readable, people.cige_similarity(reward))
    return results | {"skipped": unreadable.names}


def _sanity(args: argparse.Namespace, reward: Reward) -> Results:
    photos = _source(args.photos, args).items
    unreadable = _find_unreadable(photos, args)
    results = sanity.measure(unreadable.kept(photos), reward, seed=args.seed)
    return results | {"skipped": unreadable.names}


def _disturbance(args: argparse.Namespace, reward: Reward) -> Results:
    photos = _source(args.photos, args)
    others = _source(args.other, args).items
    unreadable = _find_unreadable([*photos.items, *others], args)
    text = None
    if args.captions:
        entries = [entry for entry in photos.entries if entry.item not in unreadable]
        prompts, _ = read_prompts(args.captions, entries)
        captions = texts_of(prompts, entries)
        text = disturbance.Text(Clip(args.clip, args.device), captions)
    backbone = _optional_backbone(args)
    results = disturbance.measure(
        unreadable.kept(photos.items),
        unreadable.kept(others),
        reward,
        backbone=backbone,
        text=text,
        seed=args.seed,
    )
    return results | {
        "backbone": backbone.name if backbone else None,
        "clip": text.clip.name if text else None,
        "skipped": unreadable.names,
    }


def _sample_size(args: argparse.Namespace, reward: Reward) -> Results:
    sample_size.check_repeats(args.repeats)
    references = _source(args.photos, args)
    backbone = _optional_backbone(args)
    if args.generated:
        pairing = _paired(args.generated, references, args)
        unreadable = _find_unreadable(_images_of([pairing]), args)
        scored = sample_size.of_pairs(pairing.without(unreadable).pairs, reward, backbone)
    else:
        unreadable = _find_unreadable(references.items, args)
        scored = sample_size.of_blurred(unreadable.kept(references.items), reward, backbone)
    results = sample_size.measure(scored, repeats=args.repeats, seed=args.seed)
    return results | {"backbone": backbone.name if backbone else None, "skipped": unreadable.names}


def _correlation(args: argparse.Namespace, reward: Reward) -> Results:
    correlation.check_folders(args.folders)
    backbone = make_backbone(args)
    if Path(args.folders[0], PIPELINE_FILE).is_file():
        heldout = Photos(args.reference, args.image_field)
        evaluation = Evaluation(
            like=Denoiser.load(args.folders[0]),
            heldout=heldout,
            real=Photos(args.real, args.image_field) if args.real else heldout,
            rewards={"cige": reward},
            backbone=backbone,
            count=as_integer(args.count, "--count", 2, 10**7),
            seed=args.seed,
        )
        points = correlation.of_models(args.folders, evaluation, args.device)
    else:
        references = _source(args.reference, args)
        pairings = {folder: _paired(folder, references, args) for folder in args.folders}
        _find_unreadable(_images_of(pairings.values()), args)
        checkpoints = {folder: pairing.pairs for folder, pairing in pairings.items()}
        points = correlation.of_samples(checkpoints, reward, backbone)
    return correlation.measure(points, backbone.distance_name) | {"backbone": backbone.name}


def _settings(args: argparse.Namespace, reward: Reward) -> Results:
    photos = _source(args.photos, args).items
    corpus = _source(args.corpus, args).items if args.corpus else []
    unreadable = _find_unreadable([*photos, *corpus], args)
    results = settings.measure(
        unreadable.kept(photos), reward, corpus=unreadable.kept(corpus), seed=args.seed
    )
    return results | {"skipped": unreadable.names}
