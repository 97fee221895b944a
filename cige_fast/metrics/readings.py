"""One pass over the images for all who read them, in memory that is allocated once."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from cige_fast.base import ranks
from cige_fast.data.batches import Unreadable, decoded
from cige_fast.data.sources import Item
from cige_fast.metrics.paired import PairScorer, items_of


class Readings:
    """Runs `network` on those images of a stream that are among `items`, and keeps its outputs.

    The network takes a list of uint8 [H, W, 3] images, and gives one or more tensors that have a
    row for each. Keeping those small tensors themselves would fragment the heap.
    """

    def __init__(
        self, network: Callable[[list[np.ndarray]], Sequence[Tensor]], items: Iterable[Item]
    ) -> None:
        self._network = network
        self.items = list(dict.fromkeys(items))
        self._rows = {item: row for row, item in enumerate(self.items)}
        self._filled = torch.zeros(len(self.items), dtype=torch.bool)
        self._tables: list[Tensor] = []

    def add(self, batch: Mapping[Item, np.ndarray]) -> None:
        """Takes the next images of the stream."""
        own = [item for item in batch if item in self._rows]
        if own:
            outputs = self._network([batch[item] for item in own])
            self._store(self._rows_of(own), outputs)

    def gather(self) -> None:
        """Brings all processes' outputs to the first. Each process must call it."""
        own = []
        if ranks.rank() > 0 and self._tables:
            rows = self._filled.nonzero()[:, 0]
            own.append((rows, [table[rows] for table in self._tables]))
        for rows, outputs in ranks.gather(own):
            self._store(rows, outputs)

    def of(self, items: Sequence[Item], output: int = 0) -> Tensor:
        """The rows of one of the network's outputs for these images, on the CPU."""
        return self._tables[output][self._rows_of(items)]

    def _rows_of(self, items: Sequence[Item]) -> Tensor:
        return torch.tensor([self._rows[item] for item in items])

    def _store(self, rows: Tensor, outputs: Sequence[Tensor]) -> None:
        if not self._tables:
            self._tables = [
                torch.empty((len(self.items), *output.shape[1:]), dtype=output.dtype)
                for output in outputs
            ]
        for table, output in zip(self._tables, outputs, strict=True):
            table[rows] = output.cpu()
        self._filled[rows] = True


def read_all(readers: Sequence[Readings | PairScorer], about: str, skip: bool) -> Unreadable:
    """Decodes each image once for all the readers, of which at most one is a `PairScorer`.

    The processes share the work, and the first one's readers end up with all the results. Bad
    images are named together in one error, or with `skip` left out and returned.
    """
    stream: list[Item] = []
    unpaired = dict.fromkeys(
        item for reader in readers if isinstance(reader, Readings) for item in reader.items
    )
    for reader in readers:
        if isinstance(reader, PairScorer):
            stream += reader.items
            for pair in reader.pairs:
                for item in items_of(pair):
                    unpaired.pop(item, None)
    stream += ranks.share(list(unpaired))

    with Unreadable(skip=skip) as unreadable:
        for batch in decoded(stream, about, unreadable):
            items = [stream[position] for position in batch.positions]
            images = dict(zip(items, batch.pixels, strict=True))
            for reader in readers:
                reader.add(images)
    for reader in readers:
        reader.gather()
    return unreadable
