"""Read and write the files that hold a model's inputs and outputs. Only TFRecords need TensorFlow."""

from __future__ import annotations

import glob
import itertools
import math
import operator
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ...base.arrays import STRING, numpy_dtype
from ...base.errors import Error, cause, format_shape, listing
from ...base.files import PathLike, local_path, replacing
from ...runtime.ports import canonical

if TYPE_CHECKING:
    from ...frontend.graph.interface import Input
    from ...runtime.model import Model, TensorSpec

    Spec: TypeAlias = Input | TensorSpec

# An array or a file for each input, or one file for all.
Inputs: TypeAlias = Mapping[str, Any] | PathLike
Batch: TypeAlias = dict[str, Any]
# For each input, its name and its leading dimension, unless it is a scalar.
BatchSizes: TypeAlias = tuple[tuple[str, tuple[int | None, ...]], ...]

_ARRAY_MAGIC = {b"\x93NUM": ".npy", b"PK\x03\x04": ".npz"}
_ZIP_ENTRY_MAGIC = b"PK\x01\x02"


def read_batches(model: Model, inputs: Inputs, batch_size: int | None = None) -> Iterator[Batch]:
    """Read arrays, `.npy`, `.npz`, `.txt` or TFRecord files, as dicts for `model.run`. The last batch may be short.

    Without `batch_size` all data is one batch, except that records come in the model's own size if that is fixed.
    """
    return dataset_for(model, inputs).batches(batch_size)


def dataset_for(model: Model, inputs: Inputs) -> Dataset:
    specs = {spec.name: spec for spec in model.inputs}
    columns = open_columns(shared(inputs, list(specs)) if is_path(inputs) else inputs)
    if unknown := [name for name in columns if name not in specs]:
        raise Error(f"the model has no input {unknown[0]!r}; its inputs are {listing(specs)}")
    return Dataset({specs[name]: column for name, column in columns.items()})


def sizes_of(batch: Batch) -> BatchSizes:
    return tuple((name, tuple(np.shape(batch[name])[:1])) for name in sorted(batch))


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def shared(location: Any, names: Sequence[str]) -> dict[str, str]:
    """Map every input to one file. If there are several inputs, the file must hold each under its name."""
    return {name: os.fspath(location) + f"#{name}" * (len(names) > 1) for name in names}


def open_columns(inputs: Any) -> dict[str, Column]:
    if not isinstance(inputs, Mapping):
        raise Error(f"inputs must be a file, or a dict from names to arrays or files, but got {type(inputs).__name__}")
    return {canonical(str(name)): _open(value, str(name)) for name, value in inputs.items()}


def locate(location: PathLike) -> tuple[list[Path], str | None]:
    """Return the files that `PATTERN` or `PATTERN#KEY` matches, and the key. A file of exactly that name wins."""
    local_path(text := os.fspath(location))
    head, _, tail = text.rpartition("#")
    for pattern, key in ((text, None), (head, tail)):
        if found := [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern)):  # noqa: PTH207
            return list(map(Path, found)), key
    return [], None


def _open(value: Any, name: str) -> Column:
    if not is_path(value):
        return Array(value)
    paths, key = locate(value)
    if not paths:
        raise Error(f"cannot read {value}: no such file")
    kinds = {_kind(path) for path in paths}
    if kinds == {"records"}:
        return Records(paths, key)
    if len(paths) > 1:
        raise Error(f"{value} matches {len(paths)} files, but only TFRecord files can be shards")
    if kinds == {".npy"} and key is not None:
        raise Error(f"{paths[0]} holds one array without a name, so it has no {key!r}")
    column = Mapped(paths[0]) if kinds == {".npy"} else Zipped(paths[0], key or name, any_key=key is None)
    if column.shape[:1] == (0,):
        raise Error(f"{paths[0]} holds no examples for {name!r}: its shape is {format_shape(column.shape)}")
    return column


def _kind(path: Path) -> str:
    if not path.is_file():
        raise Error(f"cannot read {path}: it is not a regular file")
    with reading(path), path.open("rb") as file:
        return _ARRAY_MAGIC.get(file.read(4), path.suffix if path.suffix in _ARRAY_MAGIC.values() else "records")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:
        # Damage reaches Python's own parser and several decoders, and each has errors of its own.
        raise Error(f"{path} is not a readable .npy or .npz file: {cause(error)}") from error


class Array:
    """One input's data, as an array that the caller passed."""

    def __init__(self, value: Any) -> None:
        self._value, self.shape = value, tuple(np.shape(value))

    def whole(self) -> Any:
        return self._value

    def pieces(self, size: int) -> Iterator[Any]:
        return (self.whole()[start : start + size] for start in range(0, self.shape[0], size))


class Mapped(Array):
    """A `.npy` file. It is mapped anew for each piece, since pages stay resident as long as their mapping does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), path.open("rb") as file:
            self.shape, *_ = _header(file, path.stat().st_size)

    def whole(self) -> np.ndarray:
        with reading(self.path):
            return np.asarray(np.load(self.path, mmap_mode="r", allow_pickle=False))


class Zipped(Array):
    """One array of a `.npz` file, which is inflated a piece at a time."""

    def __init__(self, path: Path, key: str, *, any_key: bool) -> None:
        with reading(path), zipfile.ZipFile(path) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            if any(_ZIP_ENTRY_MAGIC in entry.comment + entry.extra for entry in entries.values()):
                raise ValueError("one entry of its directory runs into the next")
        only = list(entries) if any_key and len(entries) == 1 else []
        if not (found := [each for each in (key, canonical(key)) if each in entries] or only):
            raise Error(f"{path} has no array {key!r}; it has {listing(entries)}")
        self.path, self._entry = path, entries[found[0]]
        with self._opened() as entry:
            self.shape, self._column_major, self._dtype = _header(entry, self._entry.file_size)

    def whole(self) -> np.ndarray:
        with self._opened() as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    def pieces(self, size: int) -> Iterator[np.ndarray]:
        if self._column_major:
            yield from Array(self.whole()).pieces(size)
            return
        with self._opened() as entry:
            _header(entry, self._entry.file_size)
            for start in range(0, self.shape[0], size):
                shape = (min(size, self.shape[0] - start), *self.shape[1:])
                yield np.frombuffer(entry.read(math.prod(shape) * self._dtype.itemsize), self._dtype).reshape(shape)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with reading(self.path), zipfile.ZipFile(self.path) as archive, archive.open(self._entry) as entry:
            yield entry


def _header(file: IO[bytes], file_bytes: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the shape, whether it is column-major, and the dtype. Only the file's size shows if they are intact."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, column_major, dtype = read(file)
    if dtype.kind not in "biufSU":
        raise ValueError(
            f"it holds {'Python objects' if dtype.hasobject else dtype.name}, rather than real numbers or text"
        )
    if (needed := math.prod(shape) * dtype.itemsize) != (found := file_bytes - file.tell()):
        raise ValueError(
            f"its header promises {dtype.name}{format_shape(shape)} in {needed:,} bytes, but {found:,} follow"
        )
    return shape, column_major, dtype


@dataclass(frozen=True)
class Records:
    """TFRecord files, or text files with a record on each line. The input that takes them gives their shape."""

    paths: Sequence[Path]
    key: str | None

    def pieces(self, spec: Spec, size: int | None) -> Iterator[np.ndarray]:
        is_text = [path.suffix.lower() == ".txt" for path in self.paths]
        if any(is_text) and (not all(is_text) or self.key or numpy_dtype(spec.dtype) != STRING):
            raise Error(f"text files have only lines, so {self.paths[0]} cannot serve input {spec.name!r}")
        if all(is_text):
            return self._strings((line for path in self.paths for line in _lines(path)), spec, size)
        from ...frontend import records

        if numpy_dtype(spec.dtype) == STRING and not self.key:
            return self._strings(records.serialized(self.paths), spec, size)
        feature = getattr(spec, "feature", None)
        is_bare = feature.lone and feature.keeps_rank if feature else _is_one_string(spec)
        shape = spec.shape if is_bare else spec.shape[1:] if spec.shape else None
        if shape is None or None in shape:
            raise Error(f"to read records, input {spec.name!r} needs a batch axis and fixed other sizes; add --shape")
        key, default = (feature.key, feature.default) if feature else (spec.name, None)
        sizes = tuple(each for each in shape if each is not None)
        field = records.Field(self.key or key, sizes, numpy_dtype(spec.dtype), default, not (self.key or feature))
        return (batch[0, ...] if is_bare else batch for batch in records.batches(self.paths, field, size))

    def _strings(self, strings: Iterator[bytes], spec: Spec, size: int | None) -> Iterator[np.ndarray]:
        """Give each example one whole record."""
        if spec.shape is None or any(each not in (1, None) for each in spec.shape[1:]):
            raise Error(f"each record is one string, so input {spec.name!r} needs a shape such as (?,) or (?, 1)")
        if not (batch := list(itertools.islice(strings, size))):
            raise Error(f"{listing(map(str, self.paths), 3)}: there is no record for input {spec.name!r}")
        while batch:
            yield np.array(batch, object).reshape([-1, *[1] * len(spec.shape)][: len(spec.shape)])
            batch = list(itertools.islice(strings, size))


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from (line.removesuffix("\n").encode() for line in file)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {path} as text in UTF-8: {cause(error)}") from error


def _is_one_string(spec: Spec) -> bool:
    return spec.shape == () and numpy_dtype(spec.dtype) == STRING


Column: TypeAlias = Array | Records


@dataclass(frozen=True)
class Dataset:
    """The data of some of a model's inputs. It can be read any number of times."""

    columns: Mapping[Spec, Column]

    @property
    def one_by_one(self) -> bool:
        """Tell whether the graph takes a single record, rather than a batch."""
        return any(x.lone if (x := getattr(spec, "feature", None)) else _is_one_string(spec) for spec in self._recorded)

    def is_split(self, size: int | None) -> bool:
        """Tell whether the batch size is that of the pieces read, rather than that of the caller's arrays."""
        return size is not None or bool(self._recorded)

    def batch_size(self, asked: int | None) -> int | None:
        return 1 if self.one_by_one else self._fixed_size if asked is None else _positive(asked)

    def batches(self, size: int | None) -> Iterator[Batch]:
        """Iterate over the batches. Scalars are repeated in every batch."""
        size = self.batch_size(size)
        streams: dict[str, Iterator[Any]] = {}
        repeated: Batch = {}
        for spec, column in self.columns.items():
            if isinstance(column, Records):
                streams[spec.name] = column.pieces(spec, size)
            elif size is None or not column.shape:
                repeated[spec.name] = column.whole()
            else:
                streams[spec.name] = column.pieces(size)
        return (batch | repeated for batch in self._zipped(streams))

    @property
    def _recorded(self) -> list[Spec]:
        return [spec for spec, column in self.columns.items() if isinstance(column, Records)]

    @property
    def _fixed_size(self) -> int | None:
        return next((spec.shape[0] for spec in self._recorded if spec.shape and spec.shape[0]), None)

    def _zipped(self, streams: Mapping[str, Iterator[Any]]) -> Iterator[Batch]:
        if not streams:
            yield {}
        for pieces in itertools.zip_longest(*streams.values()):
            counts = [0 if piece is None else 1 if self.one_by_one else len(piece) for piece in pieces]
            if min(counts) != max(counts):
                fewer, more = (list(streams)[counts.index(extreme(counts))] for extreme in (min, max))
                raise Error(f"input {fewer!r} has fewer examples than input {more!r}")
            yield dict(zip(streams, pieces, strict=True))


def _positive(size: Any) -> int:
    if not hasattr(size, "__index__") or size < 1:
        raise Error(f"the batch size must be a positive integer, but is {size!r}")
    return operator.index(size)


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a `.npz` file. `np.savez` would take some names for its options."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, storable(array))


def storable(array: np.ndarray) -> np.ndarray:
    """Widen bfloat16 to float32, which NumPy's files lack, and give strings one width, so that they need no pickle."""
    if array.dtype == STRING:
        if any(each.endswith(b"\0") for each in array.flat):
            raise Error("a string of an output ends in a zero byte, which a .npz file would lose")
        return array.astype("S")
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def unjoinable(output: str) -> Error:
    return Error(f"output {output!r} does not have the batch as its first axis, so batches cannot be joined")


def joined(names: Sequence[str], results: Sequence[Sequence[Any]], *, stack: bool = False) -> dict[str, np.ndarray]:
    """Concatenate the outputs of successive batches, or with `stack`, stack them along a new first axis."""
    if len(results) == 1 and not stack:
        return dict(zip(names, results[0], strict=True))
    outputs = {}
    for name, parts in zip(names, zip(*results, strict=True), strict=True):
        if len({part.shape[1:] for part in parts}) > 1:
            raise unjoinable(name)
        outputs[name] = np.stack(parts) if stack or parts[0].ndim == 0 else np.concatenate(parts)
    return outputs
