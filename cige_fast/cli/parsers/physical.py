"""The options of `cige physical`."""

from pathlib import Path

from cige_fast.cli.parsers.options import (
    Commands,
    add_actions,
    add_device,
    add_settings,
    runs,
)
from cige_fast.physical.recipe import Recipe


def add_command(commands: Commands) -> None:
    actions = add_actions(commands, "physical", "score whether generated people are plausible")
    training = actions.add_parser("train", help="train a scorer on labelled images")
    training.add_argument("labels", metavar="LABELS", type=Path, help="CSV or JSON Lines")
    training.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True)
    add_settings(training, Recipe)
    scoring = actions.add_parser("score", help="score images from 0 to 100")
    scoring.add_argument("scorer", metavar="FOLDER")
    scoring.add_argument("images", metavar="IMAGES")
    assessing = actions.add_parser("eval", help="compare a scorer with labels")
    assessing.add_argument("scorer", metavar="FOLDER")
    assessing.add_argument("labels", metavar="LABELS", type=Path)
    assessing.add_argument(
        "--unseen", action="store_true", help="skip files that it was trained on"
    )
    for parser, run in (training, "run_train"), (scoring, "run_score"), (assessing, "run_eval"):
        parser.add_argument("--json", action="store_true")
        add_device(parser)
        runs(parser, f"physical:{run}", alone=True)
