"""Builds an index of a million 32×32 grids, and prints its time and peak memory as JSON."""

import json
import sys
import time
from collections.abc import Iterator

import numpy as np

import cige_fast as cige
from bench.workloads import peak_memory

BATCH = 1000  # grids
BATCHES = 1000
REPEATED = 25  # batches


def batches(count: int) -> Iterator[np.ndarray]:
    """Random grids. The last batches repeat the first, so that 24 million keys are kept."""
    for number in range(count):
        rng = np.random.default_rng(number % (BATCHES - REPEATED))
        words = rng.bit_generator.random_raw(BATCH * 256)  # each has the bits for four ids
        yield (words.view(np.int16) & 8191).reshape(-1, 32, 32)


if __name__ == "__main__":
    start = time.perf_counter()
    index = cige.Index.build(batches(BATCHES))
    index.save(sys.argv[1])
    figures = {
        "seconds": time.perf_counter() - start,
        "bytes": peak_memory(),
        "grids": index.documents,
        "keys": len(index.table.keys),
    }
    print(json.dumps(figures))
