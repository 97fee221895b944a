"""Other ways to do the reward's work on a CPU."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import faiss
import numba
import numpy as np
import torch
from pycocoevalcap.cider.cider import Cider
from threadpoolctl import ThreadpoolController
from torch import Tensor
from vector_quantize_pytorch import VectorQuantize

import cige_fast as cige
from bench.torch_peers import eager_lookup
from cige_fast.ops.block_hash import MULTIPLIER, SEED

Lookup = Callable[[Tensor], Tensor]


def fastest(ways: list[Lookup], sample: Tensor) -> Lookup:
    """The way that takes the least time on those sample latents."""

    def seconds(way: Lookup) -> float:
        start = time.perf_counter()
        way(sample)
        return time.perf_counter() - start

    return min(ways, key=lambda way: min(seconds(way) for _ in range(3)))


def in_chunks(lookup: Lookup, rows: int) -> Lookup:
    """The same function, given at most `rows` rows at a time."""
    return lambda latents: torch.cat([lookup(part) for part in latents.split(rows)])


def faiss_lookup(codes: Tensor, sample: Tensor) -> Lookup:
    """FAISS's exact search, in the setting that is fastest on the sample."""
    index = faiss.IndexFlatL2(codes.shape[1])
    index.add(codes.numpy())
    threads = torch.get_num_threads()
    faiss.omp_set_num_threads(threads)
    pool = ThreadPoolExecutor(threads, initializer=faiss.omp_set_num_threads, initargs=(1,))

    def search(threshold: int, latents: Tensor) -> Tensor:
        faiss.cvar.distance_compute_blas_threshold = threshold
        return torch.from_numpy(index.search(latents.numpy(), 1)[1][:, 0])

    def on_each_thread(rows: int, latents: Tensor) -> Tensor:
        """With several threads of its own, FAISS passes over its fused kernel for small D."""
        return torch.cat(list(pool.map(functools.partial(search, 1), latents.split(rows))))

    ways: list[Lookup] = [functools.partial(search, threshold) for threshold in (1, 2**31 - 1)]
    return fastest(
        ways + [functools.partial(on_each_thread, rows) for rows in (256, 512, 1024)], sample
    )


def blas_lookup(codes: Tensor, sample: Tensor) -> Lookup:
    """One product and one SIMD argmin a chunk, with each thread on chunks of its own."""
    extended = torch.cat([-2 * codes.T, codes.square().sum(1)[None]]).numpy()
    pool = ThreadPoolExecutor(torch.get_num_threads())
    libraries = ThreadpoolController()

    def search(rows: int, latents: Tensor) -> Tensor:
        padded = np.hstack([latents.numpy(), np.ones((len(latents), 1), np.float32)])
        chunks = np.split(padded, range(rows, len(padded), rows))
        with libraries.limit(limits=1, user_api="blas"):
            ids = list(pool.map(lambda chunk: (chunk @ extended).argmin(1), chunks))
        return torch.from_numpy(np.concatenate(ids))

    return fastest([functools.partial(search, rows) for rows in (16, 64, 128, 256, 512)], sample)


def cdist_lookup(codes: Tensor, sample: Tensor) -> Lookup:
    """`torch.cdist` and an argmin, in the chunks that are fastest on the sample."""

    def nearest(latents: Tensor) -> Tensor:
        return torch.from_numpy(torch.cdist(latents, codes).numpy().argmin(1))

    return fastest([in_chunks(nearest, rows) for rows in (256, 1024)], sample)


def quantiser_lookup(codes: Tensor, sample: Tensor) -> Lookup:
    """vector-quantize-pytorch's layer, an image at a time."""
    quantiser = VectorQuantize(codes.shape[1], len(codes)).eval()
    quantiser.codebook = codes
    return in_chunks(lambda latents: quantiser(latents[None])[1][0], 1024)


LOOKUPS: dict[str, Callable[[Tensor, Tensor], Lookup]] = {
    "cige_fast": lambda codes, _: cige.Codebook(codes).lookup,
    "FAISS": faiss_lookup,
    "chunked BLAS": blas_lookup,
    "torch.cdist": cdist_lookup,
    "eager": lambda codes, _: in_chunks(lambda latents: eager_lookup(latents, codes), 1024),
    "vector-quantize-pytorch": quantiser_lookup,
}


def cider(generated: Tensor, reference: Tensor) -> Callable[[], np.ndarray]:
    """CIDEr on each grid read as a sentence of its tokens."""

    def sentences(grids: Tensor) -> dict[int, list[str]]:
        words = grids.flatten(1).tolist()
        return {number: [" ".join(map(str, grid))] for number, grid in enumerate(words)}

    ours = sentences(generated)
    theirs = sentences(reference)
    return lambda: Cider().compute_score(theirs, ours)[1]


def numpy_scores(generated: np.ndarray, reference: np.ndarray, index: cige.Index) -> np.ndarray:
    """CIGE at n = 2, beta = 0.25, tf = "count" and ids below 2^13, by inclusion and exclusion."""
    known = index.table.keys.numpy()
    known_counts = index.table.counts.numpy()
    scores = []
    for grids in np.stack([generated, reference], 1):
        ids = np.lib.stride_tricks.sliding_window_view(grids, (2, 2), (1, 2)).reshape(-1, 4).T
        keys = np.full(ids.shape[1], SEED, np.uint64)
        for column in ids.astype(np.uint64):
            keys = (keys ^ column) * np.uint64(MULTIPLIER)
            keys ^= keys >> np.uint64(32)
        places = np.minimum(np.searchsorted(known, keys.view(np.int64)), len(known) - 1)
        counts = known_counts[places] * (known[places] == keys.view(np.int64))
        hits = np.zeros((2, len(keys)))
        df = np.ones(len(keys))
        for size, factor in (2, 1), (3, -2), (4, 3):
            for subset in itertools.combinations(range(4), size):
                classes = np.unique(sum(ids[p] << 13 * p for p in subset), return_inverse=True)[1]
                for side, members in enumerate(classes.reshape(2, -1)):
                    hits[side] += factor * np.bincount(members, minlength=len(keys))[classes]
                if size == 2:
                    largest = np.zeros_like(counts)
                    np.maximum.at(largest, classes, counts)
                    df = np.maximum(df, largest[classes])
        a, b = hits * np.log(index.documents / df) / np.sqrt(hits.sum(0))
        scores.append(a @ b / math.sqrt(a @ a * (b @ b)))
    return np.array(scores)


def numba_scorer(
    index: cige.Index, by_postings: bool
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """CIGE at beta = 0.25 and tf = "count", by SIMD over all pairs or by posting lists."""
    n = index.n
    needed = n * n // 4 + 1
    documents = index.documents
    vocabulary = index.id_limit
    slots = 4 << len(index.table.keys).bit_length()
    table = np.zeros((slots, 2), np.int64)  # open addressing: key and count
    for key, count in zip(index.table.keys.tolist(), index.table.counts.tolist(), strict=True):
        slot = key % slots
        while table[slot, 1]:
            slot = (slot + 1) % slots
        table[slot] = key, count

    @numba.njit
    def gather(grids, table):
        down = grids.shape[1] - n + 1
        across = grids.shape[2] - n + 1
        ids = np.empty((n * n, 2 * down * across), np.int16)
        counts = np.ones(2 * down * across, np.int32)
        k = 0
        for side in range(2):
            for y in range(down):
                for x in range(across):
                    key = np.uint64(SEED)
                    for p in range(n * n):
                        ids[p, k] = grids[side, y + p // n, x + p % n]
                        key = (key ^ np.uint64(ids[p, k])) * np.uint64(MULTIPLIER)
                        key ^= key >> np.uint64(32)
                    slot = np.int64(key) & (slots - 1)
                    while table[slot, 1] and table[slot, 0] != np.int64(key):
                        slot = (slot + 1) & (slots - 1)
                    counts[k] = max(1, table[slot, 1])
                    k += 1
        return ids, counts

    @numba.njit
    def compare_all(ids, counts, hits, df):
        half = len(counts) // 2
        for k in range(2 * half):
            largest = np.int32(1)
            for side in range(2):
                found = np.int32(0)
                for j in range(np.uint64(side * half), np.uint64(side * half + half)):
                    equal = np.int16(0)
                    for p in range(n * n):
                        equal = np.int16(equal + (ids[p, j] == ids[p, k]))
                    found = np.int32(found + (equal >= needed))
                    largest = max(largest, counts[j] if equal >= needed else np.int32(1))
                hits[side, k] = found
            df[k] = largest

    @numba.njit
    def follow_postings(ids, counts, hits, df):
        size = len(counts)
        last = np.full((n * n, vocabulary), -1, np.int16)
        before = np.empty((n * n, size), np.int16)
        seen = np.zeros(size, np.int32)
        for k in range(size):  # meets each earlier block once for each token that they share
            side = int(2 * k >= size)
            hits[side, k] = 1
            df[k] = counts[k]
            for p in range(n * n):
                j = before[p, k] = last[p, ids[p, k]]
                last[p, ids[p, k]] = k
                while j >= 0:
                    seen[j] = max(seen[j], 32 * k) + 1
                    if seen[j] == 32 * k + needed:
                        hits[side, j] += 1
                        hits[int(2 * j >= size), k] += 1
                        df[j] = max(df[j], counts[k])
                        df[k] = max(df[k], counts[j])
                    j = before[p, j]

    count = follow_postings if by_postings else compare_all

    @numba.njit(parallel=True, fastmath=True)
    def score(generated, reference, table):
        scores = np.zeros(len(generated))
        for pair in numba.prange(len(generated)):
            ids, counts = gather(np.stack((generated[pair], reference[pair])), table)
            hits = np.zeros((2, len(counts)), np.int32)
            df = np.empty_like(counts)
            count(ids, counts, hits, df)
            product = ours = theirs = 0.0
            for k in range(len(counts)):
                idf = math.log(documents / df[k]) if df[k] > 1 else math.log(documents)
                weight = idf * idf / (hits[0, k] + hits[1, k])
                product += weight * hits[0, k] * hits[1, k]
                ours += weight * hits[0, k] ** 2
                theirs += weight * hits[1, k] ** 2
            scores[pair] = product / math.sqrt(ours * theirs)
        return scores

    numba.set_num_threads(torch.get_num_threads())
    return lambda generated, reference: score(generated, reference, table)
