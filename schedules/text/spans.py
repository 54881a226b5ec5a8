"""Read and write strings, each of which is a span of a pool of bytes, as in `base.strings`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr, TensorLoad

from ...base.strings import LENGTH_BITS
from ...sizes.symbolic import Extent, index
from ..math import elementwise
from ..serial.loops import Code
from ..serial.streams import Stream, Writer


def equals(a: Extent, b: Extent) -> Expr:
    return tirx.EQ(index(a), index(b))


def between(value: Expr, low: Extent, high: Extent) -> Expr:
    return tirx.all(value >= low, value <= high)


def either(condition: Expr, a: Extent, b: Extent) -> Expr:
    return elementwise.select(condition, index(a), index(b))


def is_space(byte: Expr) -> Expr:
    return tirx.any(equals(byte, ord(" ")), between(byte, ord("\t"), ord("\r")))


def span(start: Expr, end: Expr) -> Expr:
    return (start << index(LENGTH_BITS)) + (end - start)


class Text(NamedTuple):
    """The bytes of a pool from `start` up to `end`. Reading them in turn moves `start`, which is a cell."""

    code: Code
    pool: tirx.Buffer
    start: TensorLoad
    end: Expr

    @classmethod
    def of(cls, code: Code, pool: tirx.Buffer, given: Expr | None = None) -> Text:
        """Return the text of a span, or else of the whole pool."""
        if given is None:
            return cls(code, pool, code.cell(0), pool.shape[0])
        mask = index((1 << LENGTH_BITS) - 1)
        start = code.cell(given >> index(LENGTH_BITS) & mask)
        return cls(code, pool, start, code.cell(start + (given & mask)))

    @property
    def length(self) -> Expr:
        return self.end - self.start

    def part(self, start: Expr, end: Expr) -> Text:
        return Text(self.code, self.pool, self.code.cell(start), self.code.cell(end))

    def byte(self, offset: Extent = 0) -> Expr:
        """Return a byte that is known to exist."""
        return self.pool[self.start + offset].astype("int64")

    def little_endian(self, offset: Extent, count: int) -> Expr:
        return functools.reduce(operator.or_, (self.byte(offset + n) << 8 * n for n in range(count)))

    def peek(self) -> Expr:
        """Return the next byte, or -1 at the end."""
        return tirx.if_then_else(self.start < self.end, self.byte(), index(-1))

    def skip(self, count: Extent = 1) -> None:
        self.code.set(self.start, self.start + count)

    def skip_while(self, holds: Callable[[Expr], Expr]) -> None:
        with self.code.repeat(tirx.all(self.start < self.end, holds(self.peek()))):
            self.skip()

    def begins_with(self, other: Text) -> Expr:
        code = self.code
        agreeing, count = code.cell(0), code.cell(either(other.length <= self.length, other.length, 0))
        agrees = tirx.if_then_else(agreeing < count, equals(self.byte(agreeing), other.byte(agreeing)), False)
        with code.repeat(agrees):
            code.set(agreeing, agreeing + 1)
        return equals(agreeing, other.length)

    def is_same(self, other: Text) -> Expr:
        return tirx.all(equals(self.length, other.length), self.begins_with(other))

    def copy_to(self, out: Stream) -> None:
        with self.code.each(self.code.cell(self.length)) as n:
            out.append(self.byte(n))


@contextmanager
def each_text(code: Code, spans: tirx.Buffer, pool: tirx.Buffer) -> Iterator[tuple[Expr, Text]]:
    with code.each(spans.shape[0]) as n:
        yield n, Text.of(code, pool, spans[n])


def rewriting(edit: Callable[..., None]) -> Writer:
    """Make a kernel from `edit(text, out, *others)`, which appends a string's replacement to `out`.

    The kernel takes spans, a pool and `others`, and its last two results are the new spans and the new pool.
    """

    def write(code: Code, spans: tirx.Buffer, pool: tirx.Buffer, *rest: tirx.Buffer) -> None:
        *others, results, out = rest
        with each_text(code, spans, pool) as (n, text):
            start = code.cell(out.length)
            edit(text, out, *others)
            code.set(results[n], span(start, out.length))

    return write


def count_not_above(code: Code, table: tirx.Buffer, first: Extent, end: Extent, value: Expr) -> Expr:
    """Count the entries from `first` up to `end` of a sorted table that are at most `value`, by bisection."""
    return code.bisect(first, end, lambda at: elementwise.less_equal(table[at].astype("int64"), value)) - first
