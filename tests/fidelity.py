"""torch-fidelity, also where torchvision is not installed: its Inception does not use it."""

import functools
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image


class _Anything(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else _Anything(name)


@functools.cache
def load():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "peers"))])  # see the Makefile
        if not importlib.util.find_spec("torch_fidelity"):
            pytest.skip("needs torch-fidelity")
        if not importlib.util.find_spec("torchvision"):
            for name in "", ".datasets", ".transforms", ".transforms.functional":
                patch.setitem(sys.modules, f"torchvision{name}", _Anything(name))
        return importlib.import_module("torch_fidelity")


def write_random_inception(path):
    """Weights that keep the activations' size, so that the features depend on the image."""
    network = load().FeatureExtractorInceptionV3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: None)
        patch.setattr(network, "load_state_dict", lambda *_: None)
        weights = network("inception", ["2048"], "none").state_dict()
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if name.endswith(("conv.weight", "fc.weight")):
            torch.nn.init.kaiming_normal_(weight, generator=generator)
    torch.save(weights, path)
    return str(path)


class Files(torch.utils.data.Dataset):
    """A folder as torch-fidelity takes it without torchvision."""

    def __init__(self, folder):
        self.paths = sorted(Path(folder).iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return torch.from_numpy(np.array(Image.open(self.paths[number]))).permute(2, 0, 1)
