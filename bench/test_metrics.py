"""The standard metrics beside torchmetrics and torch-fidelity."""

import pytest
import torch
from PIL import Image
from torchmetrics.image.fid import _compute_fid

from cige_fast import metrics
from cige_fast.metrics.evaluation import evaluate
from cige_fast.metrics.inputs import Inputs
from cige_fast.rl.evaluation import as_bytes
from tests import fidelity


@pytest.fixture(scope="module")
def features():
    """Two sets of features like a network's: not negative, and with a falling spectrum."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(2048, 2048, generator=generator) / torch.arange(1, 2049)[:, None]
    first, second = torch.randn(2, 10_000, 2048, generator=generator) @ mixing
    return first.relu(), (1.1 * second).relu()


def _torchmetrics(*sets):
    moments = []
    for features in sets:
        moments += [features.double().mean(0), features.double().T.cov()]
    return float(_compute_fid(*moments))


def _fidelity(*sets):
    fid = fidelity.load().metric_fid
    statistics = map(fid.fid_features_to_statistics, sets)
    return fid.fid_statistics_to_metric(*statistics, verbose=False)["frechet_inception_distance"]


@pytest.mark.parametrize("name", ["cige_fast", "torchmetrics", "torch-fidelity"])
@pytest.mark.parametrize("count", [500, 10_000])
def test_frechet_distance(measure, features, count, name):
    sets = [part[:count] for part in features]
    distance = {
        "cige_fast": metrics.frechet_distance,
        "torchmetrics": _torchmetrics,
        "torch-fidelity": _fidelity,
    }[name]
    expected = metrics.frechet_distance(*sets)

    def check(found):
        assert found == pytest.approx(expected, rel=1e-3)

    measure(f"Fréchet distance, {count:,}×2048 features", name, lambda: distance(*sets), check)


@pytest.mark.parametrize("name", ["cige_fast", "torch-fidelity"])
def test_precision_and_recall(measure, features, name):
    def theirs(generated, reference):
        return fidelity.load().metric_prc.calculate_precision_recall_full(generated, reference)

    both = metrics.precision_recall if name == "cige_fast" else theirs
    expected = metrics.precision_recall(*features)

    def check(found):
        assert found == pytest.approx(expected, abs=1e-3)

    measure("precision and recall, 10,000×2048 features", name, lambda: both(*features), check)


@pytest.fixture(scope="module")
def job(pairs, tmp_path_factory):
    """The inputs of an evaluation of 64 pairs of files, and its figures."""
    root = tmp_path_factory.mktemp("eval")
    for name, images in zip(("generated", "real"), pairs, strict=True):
        (root / name).mkdir()
        for number, image in enumerate(as_bytes(images[:64])):
            Image.fromarray(image).save(root / name / f"{number:03}.png")
    weights = fidelity.write_random_inception(root / "inception.pth")
    inputs = Inputs(str(root / "generated"), str(root / "real"), backbone=weights)
    return inputs, evaluate(inputs)["metrics"]


@pytest.mark.parametrize("name", ["cige_fast", "torch-fidelity"])
def test_eval(measure, job, name):
    inputs, expected = job

    def ours():
        return evaluate(inputs)["metrics"]["frechet_distance"]["value"]

    def theirs():
        return fidelity.load().calculate_metrics(
            input1=fidelity.Files(inputs.generated),
            input2=fidelity.Files(inputs.reference),
            fid=True,
            isc=True,
            prc=True,
            feature_extractor="inception-v3-compat",
            feature_extractor_weights_path=inputs.backbone,
            batch_size=16,
            cuda=False,
            verbose=False,
            cache=False,
            save_cpu_ram=True,
        )["frechet_inception_distance"]

    def check(found):
        assert found == pytest.approx(expected["frechet_distance"]["value"], rel=1e-2)

    work = "`cige eval` with Inception, 64 pairs of files"
    measure(work, name, ours if name == "cige_fast" else theirs, check)
