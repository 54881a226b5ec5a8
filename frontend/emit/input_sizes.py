"""Create, name and merge the dynamic dimensions of a model's inputs."""

import itertools
from collections import Counter
from collections.abc import Sequence

from tvm.ir import Var

from ...sizes.symbolic import Extent, Shape, dynamic_dim, is_static
from ..graph.interface import Input

# The estimates that guide schedules. The sides of images are not round, so that no tile wins by dividing them.
BATCH, SIDE, LENGTH = (1, 8), (200, 330), (40, 130)
TEXT_BYTES = (256, 4096)


class InputSizes:
    def __init__(self, inputs: Sequence[Input]) -> None:
        # Whether two dimensions that meet in a broadcast stay apart, so that either may be 1.
        self.may_broadcast = True
        self._names = Counter[str]()
        self._shapes = {
            each: tuple(self._new(axis, each.shape) if size is None else size for axis, size in enumerate(each.shape))
            for each in inputs
            if each.shape is not None
        }

    def __getitem__(self, each: Input) -> Shape:
        return self._shapes.get(each, ())

    def merge(self, equalities: Sequence[tuple[Extent, Extent]]) -> bool:
        """Replace each dynamic dimension that must equal an earlier one or a number. Return whether any did."""
        # First axes come first, so that a batch keeps its estimate wherever else it appears.
        sizes = [size for part in (slice(1), slice(1, None)) for shape in self._shapes.values() for size in shape[part]]
        order = list(dict.fromkeys(size for size in sizes if isinstance(size, Var)))
        ranks, merged = {size: n for n, size in enumerate(order)}, dict[Var, Extent]()

        def final(size: Extent) -> Extent:
            return final(merged[size]) if size in merged else size

        for pair in equalities:
            if all(is_static(size) or size in ranks for size in pair):
                kept, dropped = sorted(map(final, pair), key=lambda size: ranks.get(size, -1))
                if ranks.get(dropped, -1) > ranks.get(kept, -1):
                    merged[dropped] = kept
        self._shapes = {each: tuple(map(final, shape)) for each, shape in self._shapes.items()}
        return bool(merged)

    def merge_batches(self) -> bool:
        batches = [shape[0] for shape in self._shapes.values() if not is_static(*shape[:1])]
        return self.merge(list(itertools.pairwise(batches)))

    def _new(self, axis: int, shape: Sequence[int | None]) -> Var:
        if axis == 0:
            name, estimate = "batch", BATCH
        elif len(shape) >= 4:
            name, estimate = ("height", "width")[shape[1:axis].count(None) % 2], SIDE
        else:
            name, estimate = "length", LENGTH
        self._names[name] += 1
        return dynamic_dim(name if self._names[name] == 1 else f"{name}_{self._names[name]}", *estimate)
