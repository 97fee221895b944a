"""Compiles the shipped kernels without a GPU, and lists the configurations that spill registers.

Usage: python -m tests.compile_kernels CAPABILITY [--json]. With --json it reports on every
configuration. Triton's interpreter must be off. With CIGE_TEST_EVERY=1 it compiles every
configuration, and not only the usual ones.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from cige_fast.kernels import (
    block_hash,
    conv,
    credit,
    frequency,
    integer_conv,
    lookup,
    nearest,
    patches,
    pixel_bytes,
    records,
    resize,
    score,
)
from cige_fast.ops.score import ScoreSettings, match_threshold
from cige_fast.tokenizers import load_tokenizer
from cige_fast.tokenizers.vqvae import LAYERS

CAPABILITY = int(sys.argv[1])
EVERY = bool(os.environ.get("CIGE_TEST_EVERY"))
# sm_80 stands in for the other Ampere and Ada chips too, the smallest of which have 99 KB.
SHARED_MEMORY = {80: 101_376, 90: 232_448}[CAPABILITY]
TARGET = GPUTarget("cuda", CAPABILITY, 32)
BACKEND = make_backend(TARGET)
reports = {}


def compile_instead(kernel, programs, *args, **constants):
    constants["enable_fp_fusion"] = True
    bound, special, options = create_function_from_signature(
        kernel.signature, kernel.params, BACKEND
    )(*args, **constants)
    options, signature, fixed, attributes = kernel._pack_args(
        BACKEND, constants, bound, special, options
    )
    name = (
        f"{kernel.fn.__name__} {[kind for kind in signature.values() if '*' in kind]} {constants}"
    )
    if name in reports:
        return
    compiled = triton.compile(
        ASTSource(kernel, signature, fixed, attributes), TARGET, options.__dict__
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name],
            text=True,
            stderr=subprocess.STDOUT,
        )
    reports[name] = {
        "spilled": len(re.findall(r"\b(STL|LDL)\b", listing)),
        "fits": compiled.metadata.shared <= SHARED_MEMORY,
        "products": sorted(set(re.findall(r"\b[HI]G?MMA\.[\w.]+", listing))),
        "specialised": [
            parameter.name
            for parameter, value in zip(kernel.params, args, strict=False)
            if isinstance(value, int) and not parameter.do_not_specialize
        ],
    }


for module in (
    block_hash,
    conv,
    credit,
    integer_conv,
    lookup,
    nearest,
    patches,
    pixel_bytes,
    records,
    resize,
    score,
):
    module.launch = compile_instead

cpu, grids = torch.device("cpu"), torch.zeros(2, 8, 8, dtype=torch.int64)
for dim in (3, 4, 8, 32, 64, 128, 256, 384) if EVERY else (32, 64, 256):
    for cosine in (False, True) if EVERY else (dim == 32,):
        tiles = lookup.default_tiles(dim, SHARED_MEMORY)
        codes = lookup.Codes(torch.randn(300, dim).double(), torch.arange(300), cosine, cpu, tiles)
        for dtype in [torch.float32] + [torch.float16, torch.bfloat16, torch.float64] * (
            EVERY and dim == 64
        ):
            lookup.lookup(torch.zeros(5, dim, dtype=dtype), codes)
    if EVERY or dim == 32:
        codes = nearest.Codes(torch.randn(300, dim).double(), torch.arange(300), cpu)
        for k in (16, 32) if EVERY else (16,):
            nearest.nearest(torch.zeros(5, dim).double(), codes, k)

table = frequency.Table(grids, grids.int(), grids.int(), 4)
for n in (1, 2, 3, 4) if EVERY else (2, 3):
    block_hash.block_hash(grids, n)
    for threshold in range(1, n * n + 1) if EVERY else [match_threshold(0.25, n)]:
        settings = ScoreSettings(documents=100, id_limit=8192, n=n, threshold=threshold, form=0)
        arguments = grids, grids[:, None], table, settings
        score.score(*arguments)
        credit.credit(*arguments)

for dtype in torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64:
    for patch in 1, 4:
        patches.patches(torch.zeros(1, 3, 8, 8, dtype=dtype), patch, 0.0, 1.0)
    if EVERY or dtype in (torch.uint8, torch.float32):
        pixel_bytes.pixel_bytes(torch.zeros(1, 3, 8, 8, dtype=dtype), 0.0, 1.0)
        resize.resize(torch.zeros(1, 3, 8, 8, dtype=dtype), 5, 5, 0.0, 1.0)

tokenizer = load_tokenizer()
for layer in tokenizer.stem, *sum(tokenizer.stages, []), *tokenizer.heads:
    filters = integer_conv.Filters.of(layer.weight, layer.scale, layer.bias, cpu)
    values = torch.zeros(1, 8, 8, layer.weight.shape[3], dtype=torch.uint8)
    coarser = torch.zeros(1, 4, 4, 32) if layer in tokenizer.heads[:-1] else None
    integer_conv.integer_conv(values, coarser, filters, layer.stride, int(layer.kind))

inputs = 48
for outputs, kernel, stride in LAYERS:
    for bf16 in False, True:
        filters = conv.Filters(
            torch.randn(outputs, kernel, kernel, inputs), torch.zeros(outputs), bf16, cpu
        )
        conv.conv(torch.zeros(1, 8, 8, inputs), filters, stride, inputs != 128)
    inputs = outputs

if "--json" in sys.argv:
    print(json.dumps(reports))
else:
    spills = {name: report["spilled"] for name, report in reports.items() if report["spilled"]}
    print(f"sm_{CAPABILITY}, Triton {triton.__version__}: {len(spills)} of {len(reports)} spill")
    for name, count in spills.items():
        print(f"{count:6} loads and stores in {name}")
