"""Parse serialised `tf.train.Example` records. No length that a record states is trusted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...sizes.symbolic import index
from ..math.scalars import reinterpret
from ..serial.loops import Code
from ..serial.streams import Stream
from .spans import Text, between, each_text, either, equals, span

# The wire types of protocol buffers.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# By dtype: the field of `Feature` that holds such a list, and the wire type of a value that is not packed.
_LISTS = {"string": (1, _DELIMITED), "float32": (2, _FIXED32), "int64": (3, _VARINT)}


def _tag(field: int, wire_type: int = _DELIMITED) -> int:
    return field << 3 | wire_type


class _Message(NamedTuple):
    """The rest of a message. After a fault, which all messages of a record share, loops over their fields end."""

    text: Text
    faults: Expr

    @contextmanager
    def fields(self) -> Iterator[None]:
        with self.text.code.repeat(tirx.all(self.text.start < self.text.end, self.faults < 1)):
            yield

    def expect(self, condition: Expr) -> None:
        self.text.code.set(self.faults, either(condition, self.faults, 1))

    def varint(self) -> Expr:
        code = self.text.code
        value, shift, byte = code.cell(0), code.cell(0), code.cell(0x80)
        with code.repeat(tirx.all(byte >= 0x80, shift < 64)):
            code.set(byte, self.text.peek())
            self.text.skip(either(byte < 0, 0, 1))
            code.set(value, value | (byte & index(0x7F)) << shift)
            code.set(shift, shift + 7)
        self.expect(between(byte, 0, 0x7F))
        return value

    def take(self, count: Expr) -> _Message:
        """Read so many bytes, or none if they are not there."""
        self.expect(between(count, 0, self.text.length))
        taken = self.text.part(self.text.start, self.text.start + either(self.faults < 1, count, 0))
        self.text.skip(taken.length)
        return _Message(taken, self.faults)

    def delimited(self) -> _Message:
        return self.take(self.varint())


def locate(code: Code, *buffers: Buffer) -> None:
    """Find the span of each wanted key's `Feature` in each record, or 0, and mark the records that are corrupt."""
    records, pool, keys, key_pool, features, are_corrupt = buffers
    code.fill(features, 0)
    # Records list their features in the same order, so each search begins where the last ended.
    guess, count = code.cell(0), keys.shape[0]

    def entry(record: Expr, message: _Message) -> None:
        key, value = code.cell(0), code.cell(0)
        with code.each(2):
            tag = message.varint()
            message.expect(tirx.any(equals(tag, _tag(1)), equals(tag, _tag(2))))
            text = message.delimited().text
            code.set(key, either(equals(tag, _tag(1)), span(text.start, text.end), key))
            code.set(value, either(equals(tag, _tag(2)), span(text.start, text.end), value))
        message.expect(message.text.start >= message.text.end)
        name, left = Text.of(code, pool, key), code.cell(count)
        with code.repeat(left > 0):
            with code.when(name.is_same(Text.of(code, key_pool, keys[guess]))) as is_found:
                code.set(features[guess * records.shape[0] + record], value)
            code.set(left, either(is_found, 0, left - 1))
            code.set(guess, either(guess + 1 < count, guess + 1, 0))

    with each_text(code, records, pool) as (record, text):
        example = _Message(text, code.cell(0))
        with example.fields():
            tag = example.varint()
            wire_type, size = code.cell(tag & index(7)), code.cell(0)
            with code.when(tirx.any(equals(wire_type, _VARINT), equals(wire_type, _DELIMITED))) as has_varint:
                code.set(size, either(equals(wire_type, _DELIMITED), example.varint(), 0))
            fixed = either(equals(wire_type, _FIXED64), 8, either(equals(wire_type, _FIXED32), 4, -1))
            content = example.take(code.cell(either(has_varint, size, fixed)))
            with code.when(equals(tag, _tag(1))), content.fields():
                content.expect(equals(content.varint(), _tag(1)))
                entry(record, content.delimited())
        code.set(are_corrupt[record], example.faults)


def _read_list(feature: _Message, dtype: str, take: Callable[[Expr], None]) -> None:
    """Give each value of a `Feature` that is not empty to `take`. Numbers may be packed or not."""
    code, (field, wire_type) = feature.text.code, _LISTS[dtype]

    def one(message: _Message) -> None:
        if dtype == "int64":
            take(message.varint())
            return
        text = (message.delimited() if dtype == "string" else message.take(index(4))).text
        with code.when(message.faults < 1):
            bits = text.little_endian(0, 4)
            take(span(text.start, text.end) if dtype == "string" else reinterpret(bits.astype("uint32"), dtype))

    feature.expect(equals(feature.varint(), _tag(field)))
    values = feature.delimited()
    with values.fields():
        tag = values.varint()
        with code.when(equals(tag, _tag(1, wire_type))) as is_single:
            one(values)
        with code.when(tirx.Not(is_single)):
            values.expect(equals(tag, _tag(1)))
            with (packed := values.delimited()).fields():
                one(packed)


def read_ragged(
    code: Code, features: Buffer, pool: Buffer, counts: Buffer, are_wrong: Buffer, values: Stream, *, dtype: str
) -> None:
    """List the values of one feature in all records, and mark the records in which it is corrupt or of another type."""
    with each_text(code, features, pool) as (record, text):
        feature, before = _Message(text, code.cell(0)), code.cell(values.length)
        with code.when(text.start < text.end):
            _read_list(feature, dtype, values.append)
        code.set(counts[record], values.length - before)
        code.set(are_wrong[record], feature.faults)


def read_dense(code: Code, *buffers: Buffer, dtype: str, size: int) -> None:
    """Do as `read_ragged` for a feature with `size` values, or else its defaults, if there are any."""
    features, pool, defaults, values, are_wrong = buffers
    with each_text(code, features, pool) as (record, text):
        feature, count = _Message(text, code.cell(0)), code.cell(0)

        def take(value: Expr) -> None:
            with code.when(count < size):
                code.set(values[record * size + count], value)
            code.set(count, count + 1)

        with code.when(text.start < text.end) as is_present:
            _read_list(feature, dtype, take)
        with code.when(tirx.Not(is_present)), code.each(defaults.shape[0]) as n:
            take(defaults[n])
        feature.expect(equals(count, size))
        code.set(are_wrong[record], feature.faults)
