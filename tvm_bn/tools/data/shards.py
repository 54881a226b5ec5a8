"""Cut a data set into shards that any process can read alone. The cuts never depend on who will read them."""

from __future__ import annotations

import copy
import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...base.files import PathLike
from ...runtime.model import TensorSpec
from . import Array, Batch, Column, Dataset, Mapped, Records, Zipped, reading

# A shard of an array has at least this many values, so that it outweighs the cost of a task and of a file.
MIN_VALUES = 1 << 20
MAX_ARRAY_SHARDS = 1024


@dataclass(frozen=True)
class Shard:
    number: int
    dataset: Dataset
    batch_size: int

    def batches(self) -> Iterator[Batch]:
        return self.dataset.batches(self.batch_size)

    def digest(self) -> str:
        """Hash the shard's content and batch size, but not the paths of its files."""
        digest = hashlib.sha256(str(self.batch_size).encode())
        for spec, column in sorted(self.dataset.columns.items(), key=lambda each: each[0].name):
            if isinstance(column, Records):
                digest.update(repr((spec.name, column.key, list(map(file_digest, column.paths)))).encode())
                continue
            for piece in map(np.asarray, column.pieces(self.batch_size) if column.shape else [column.whole()]):
                digest.update(repr((spec.name, piece.dtype.str, piece.shape)).encode())
                digest.update(repr(piece.tolist()).encode() if piece.dtype == object else piece.tobytes())
        return digest.hexdigest()


def file_digest(path: PathLike) -> str:
    digest = hashlib.sha256()
    with reading(Path(path)), Path(path).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def split(dataset: Dataset, batch_size: int | None) -> list[Shard]:
    """Shard records file by file, and arrays by whole batches. Inputs that cannot be cut alike make one shard."""
    size = dataset.batch_size(batch_size) or 1
    whole = {_portable(spec, column): _anchored(column) for spec, column in dataset.columns.items()}
    records = {spec: each for spec, each in whole.items() if isinstance(each, Records)}
    arrays = {spec: each for spec, each in whole.items() if isinstance(each, Array) and each.shape}
    cuts: Sequence[dict[Any, Column]] = []
    if not arrays and len({len(each.paths) for each in records.values()}) == 1:
        files = zip(*(each.paths for each in records.values()), strict=True)
        cuts = [
            {spec: replace(each, paths=[path]) for (spec, each), path in zip(records.items(), paths, strict=True)}
            for paths in files
            if not all(map(_is_empty, paths))
        ]
    elif arrays and not records and not any(isinstance(each, Zipped) for each in arrays.values()):
        ranges = _rows(list(arrays.values()), size)
        cuts = [{spec: _section(each, rows) for spec, each in arrays.items()} for rows in ranges]
    return [Shard(number, Dataset(whole | cut), size) for number, cut in enumerate(cuts or [{}])]


def _portable(spec: Any, column: Column) -> Any:
    """Return a spec that unpickles without TensorFlow. The frontend's own loads it, and only records need that."""
    return spec if isinstance(column, Records) else TensorSpec(spec.name, spec.shape, spec.dtype)


def _anchored(column: Column) -> Column:
    """Make the column's paths absolute, since a worker has its own working folder."""
    if isinstance(column, Records):
        return replace(column, paths=[path.absolute() for path in column.paths])
    if isinstance(column, Mapped | Zipped):
        column = copy.copy(column)
        column.path = column.path.absolute()
    return column


def _is_empty(path: Path) -> bool:
    """Tell whether a TFRecord file, plain or compressed, has no records."""
    with reading(path), path.open("rb") as file:
        start, inflater = file.read(1024), zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        return not start or (not inflater.decompress(start, 1) and inflater.eof and not inflater.unused_data)
    except zlib.error:
        return False


def _rows(arrays: Sequence[Array], batch_size: int) -> list[slice]:
    length, width = max(each.shape[0] for each in arrays), sum(math.prod(each.shape[1:]) for each in arrays)
    least = max(MIN_VALUES / max(width, 1), length / MAX_ARRAY_SHARDS)
    step = math.ceil(least / batch_size) * batch_size
    return [slice(start, start + step) for start in range(0, length, step)]


def _section(array: Array, rows: slice) -> Array:
    return _MappedRows(array, rows) if isinstance(array, Mapped) else Array(array.whole()[rows])


class _MappedRows(Array):
    def __init__(self, file: Mapped, rows: slice) -> None:
        self._file, self._rows = file, rows
        self.shape = (len(range(file.shape[0])[rows]), *file.shape[1:])

    def whole(self) -> np.ndarray:
        return self._file.whole()[self._rows]
