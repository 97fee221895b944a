"""Runs PyTorch code at a stated precision, whatever the caller's autocast and TF32 settings."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, get_args

import torch

from cige_fast.base.choices import Precision
from cige_fast.base.scalars import check_choice


class _StrictFloat32:
    """PyTorch's TF32 switches are process-wide: they stay off while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._switch_off()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()

    def _switch_off(self) -> None:
        backends: Any = torch.backends
        ops = (
            backends.cuda.matmul,
            backends.cudnn.conv,
            backends.cudnn.rnn,
            backends.mkldnn.matmul,
            backends.mkldnn.conv,
        )
        for op in ops:
            self._undo.callback(setattr, op, "fp32_precision", op.fp32_precision)
        # The older switches must agree with those. Reading one raises if they do not.
        with contextlib.suppress(RuntimeError):
            self._undo.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            self._undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for op in ops:
            op.fp32_precision = "ieee"


_STRICT = _StrictFloat32()


@contextlib.contextmanager
def fixed_numerics(device: torch.device, precision: Precision) -> Iterator[None]:
    with torch.autocast(device.type, torch.bfloat16, precision == "bf16"), _STRICT:
        yield


def check_precision(precision: str) -> None:
    check_choice(precision, "precision", get_args(Precision))
