"""Read one feature of TFRecord files of `tf.train.Example`, with TensorFlow's own reader, parser and decoders."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ..base.arrays import STRING, conform, is_float
from ..base.errors import Error, cause, format_shape, listing
from .graph.quiet import tf
from .graph.tf_example import LISTS

_COMPRESSIONS = ("", "GZIP", "ZLIB")
_IMAGE_CHANNELS = (1, 3, 4)
_STORED_DTYPES = {kind: dtype for dtype, kind in LISTS.items()}


class _Record(NamedTuple):
    path: Path
    number: int
    content: bytes

    def refusal(self, problem: str) -> Error:
        return Error(f"{self.path}, record {self.number}: {problem}")

    def features(self) -> Any:
        try:
            return tf.train.Example.FromString(self.content).features.feature
        except DecodeError:
            raise self.refusal("it is not a tf.train.Example") from None


@dataclass(frozen=True)
class Field:
    """The feature to take from each record, and the shape and dtype to give it."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    default: np.ndarray | None = None
    # Whether a record's only feature will do, whatever its key.
    any_key: bool = False


def batches(paths: Sequence[Path], field: Field, size: int | None) -> Iterator[np.ndarray]:
    """Yield `size` records at a time, across files, or all at once if it is `None`."""
    if not tf.executing_eagerly():
        raise Error("reading TFRecords needs TensorFlow's eager execution, but a Graph is being built, or it is off")
    records, reader = itertools.chain.from_iterable(map(_records, paths)), None
    while batch := list(itertools.islice(records, size)):
        reader = reader or _Reader(field, batch[0])
        yield reader.read(batch)
    if reader is None:
        raise Error(f"{listing(map(str, paths), 3)}: there is no record to read feature {field.key!r} from")


def serialized(paths: Sequence[Path]) -> Iterator[bytes]:
    return (record.content for path in paths for record in _records(path))


def _records(path: Path) -> Iterator[_Record]:
    """Yield a file's records. The first checksum tells the compression, as a length can mimic a magic number."""
    number = 0
    for compression in _COMPRESSIONS:
        try:
            # Absolute, so that TensorFlow never takes the name for an address.
            for content in tf.data.TFRecordDataset(str(path.resolve()), compression).as_numpy_iterator():
                yield _Record(path, number, content)
                number += 1
            return
        except tf.errors.DataLossError as error:
            if number:
                raise Error(f"{path}, record {number}: it is corrupt or cut off") from error
        except tf.errors.OpError as error:
            raise Error(f"cannot read {path}: {cause(error)}") from error
    raise Error(f"{path}, record 0: it is corrupt or cut off, or the file is not .npy, .npz, .txt or TFRecord")


class _Reader:
    """A parser for one feature. The first record tells how the feature is stored."""

    def __init__(self, field: Field, first: _Record) -> None:
        found = first.features()
        self._key = next(iter(found)) if field.any_key and len(found) == 1 and field.default is None else field.key
        self._field, self._kind = field, found[self._key].WhichOneof("kind") if self._key in found else None
        self._kind = self._kind or ("float_list" if is_float(field.dtype) else "int64_list")
        self._kind = "bytes_list" if field.dtype == STRING else self._kind
        self._is_encoded = self._kind == "bytes_list" and field.dtype != STRING
        self._count = 1 if self._is_encoded else math.prod(field.shape)
        self._spec = tf.io.FixedLenFeature([self._count], _STORED_DTYPES[self._kind])
        if field.default is not None and field.default.size == self._count and self._kind != "bytes_list":
            self._spec = self._spec._replace(default_value=field.default.astype(self._spec.dtype))

    def read(self, batch: Sequence[_Record]) -> np.ndarray:
        values, dtype = self._parse(batch), self._field.dtype
        if self._is_encoded:
            return np.stack([self._decode(record, content) for record, (content,) in zip(batch, values, strict=True)])
        what = f"{batch[0].path}, from record {batch[0].number}: feature {self._key!r}"
        values = values.astype(dtype) if is_float(dtype) or dtype.kind == "b" else conform(values, dtype, what)
        return values.reshape(len(batch), *self._field.shape)

    def _parse(self, batch: Sequence[_Record]) -> np.ndarray:
        try:
            return tf.io.parse_example([each.content for each in batch], {self._key: self._spec})[self._key].numpy()
        except (tf.errors.OpError, UnicodeDecodeError) as error:
            # TensorFlow does not say which record it was, and its message may quote bytes that are no text.
            if len(batch) > 1:
                for record in batch:
                    self._parse([record])
            raise batch[0].refusal(self._diagnose(batch[0]) or cause(error)) from error

    def _diagnose(self, record: _Record) -> str | None:
        found = record.features()
        if self._key not in found:
            return f"it has no feature {self._key!r}, only {listing(sorted(found))}; choose one with FILE#FEATURE"
        if (kind := found[self._key].WhichOneof("kind")) != self._kind:
            return f"feature {self._key!r} must be a {self._kind}, but is {f'a {kind}' if kind else 'empty'}"
        if (count := len(getattr(found[self._key], self._kind).value)) != self._count:
            shape = format_shape(self._field.shape)
            return f"feature {self._key!r} must have {self._count} value(s) for the shape {shape}, but has {count}"
        return None

    def _decode(self, record: _Record, content: bytes) -> np.ndarray:
        """Decode an encoded image, or else the raw bytes of an array."""
        shape, dtype = self._field.shape, self._field.dtype
        try:
            if (image := _image(content, shape)) is not None:
                return (image if is_float(dtype) else image.round()).astype(dtype)
            problem = "that is not the shape of an image"
        except tf.errors.OpError:
            problem = "it is not an intact JPEG, PNG, GIF or BMP image"
        for stored in (dtype, np.dtype("uint8")):
            if len(content) == math.prod(shape) * stored.itemsize:
                return np.frombuffer(content, stored).reshape(shape).astype(dtype)
        raise record.refusal(
            f"feature {self._key!r} has {len(content):,} bytes, which are not {dtype.name} or uint8 values of shape "
            f"{format_shape(shape)}, and {problem}"
        )


def _image(content: bytes, shape: tuple[int, ...]) -> np.ndarray | None:
    """Decode pixels from 0 to 255, stretched to fit. Return `None` unless `shape` is HW, HWC or CHW."""
    first = len(shape) == 3 and shape[-1] not in _IMAGE_CHANNELS
    sizes = (*shape, 1) if len(shape) == 2 else (*shape[1:], shape[0]) if first else shape
    if len(sizes) != 3 or sizes[-1] not in _IMAGE_CHANNELS:
        return None
    height, width, channels = sizes
    # Not every decoder can convert colour to grey.
    image = tf.io.decode_image(content, 0 if channels == 1 else channels, expand_animations=False)
    if image.shape[-1] > channels:
        image = tf.image.rgb_to_grayscale(image[..., :3]) if image.shape[-1] >= 3 else image[..., :1]
    if image.shape[:2] != (height, width):
        image = tf.image.resize(image, (height, width))
    pixels = image.numpy().astype("float32")
    return pixels.transpose(2, 0, 1) if first else pixels.reshape(shape)
