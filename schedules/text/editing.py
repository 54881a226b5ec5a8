"""Compare, cut, split and join strings of bytes."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...sizes.symbolic import index
from ..serial.loops import Code
from ..serial.streams import Stream
from .spans import Text, between, each_text, either, equals, is_space, span


def compare(code: Code, a: Buffer, a_pool: Buffer, b: Buffer, b_pool: Buffer, results: Buffer) -> None:
    with each_text(code, a, a_pool) as (n, text):
        code.set(results[n], text.is_same(Text.of(code, b_pool, b[n])))


def change_case(text: Text, out: Stream, *, lower: bool) -> None:
    """Change the case of ASCII letters alone."""
    first = ord("A" if lower else "a")
    with text.code.each(text.length) as n:
        out.append(text.byte(n) ^ either(between(text.byte(n), first, first + 25), 32, 0))


def strip(code: Code, spans: Buffer, pool: Buffer, results: Buffer) -> None:
    with each_text(code, spans, pool) as (n, text):
        text.skip_while(is_space)
        with code.repeat(tirx.if_then_else(text.start < text.end, is_space(text.byte(text.length - 1)), False)):
            code.set(text.end, text.end - 1)
        code.set(results[n], span(text.start, text.end))


def count_characters(code: Code, spans: Buffer, pool: Buffer, results: Buffer) -> None:
    with each_text(code, spans, pool) as (n, text):
        count = code.cell(0)
        with code.each(text.length) as at:
            code.set(count, count + either(_continues(text.byte(at)), 0, 1))
        code.set(results[n], count)


def _continues(byte: Expr) -> Expr:
    """Tell whether a byte of UTF-8 belongs to the character before it."""
    return between(byte, 0x80, 0xBF)


def substrings(
    code: Code, spans: Buffer, pool: Buffer, positions: Buffer, lengths: Buffer, results: Buffer, *, in_bytes: bool
) -> None:
    """Cut each string, in bytes or in characters. The result is -1 where a position lies outside its string."""

    def forwards(text: Text, count: Expr) -> Expr:
        left = code.cell(count)
        with code.repeat(tirx.all(left > 0, text.start < text.end)):
            text.skip(1)
            if not in_bytes:
                text.skip_while(_continues)
            code.set(left, left - 1)
        return left

    with each_text(code, spans, pool) as (n, text):
        first, left = code.cell(text.start), forwards(text, positions[n])
        with code.when(left < 0):
            code.set(text.start, text.end)
            with code.repeat(tirx.all(left < 0, text.start > first)):
                text.skip(-1)
                is_start = tirx.any(tirx.Not(_continues(text.byte())), equals(text.start, first))
                code.set(left, left + (1 if in_bytes else either(is_start, 1, 0)))
        start = code.cell(text.start)
        forwards(text, either(lengths[n] < 0, text.length, lengths[n]) if in_bytes else lengths[n])
        code.set(results[n], either(equals(left, 0), span(start, text.start), -1))


def split_at_any(
    code: Code, spans: Buffer, pool: Buffer, is_delimiter: Buffer, counts: Buffer, parts: Stream, *, skips_empty: bool
) -> None:
    """Split at the bytes that a table marks. An empty string has no parts."""
    with each_text(code, spans, pool) as (n, text):
        before = code.cell(parts.length)
        with code.when(text.start < text.end), code.repeat(text.start <= text.end):
            start = code.cell(text.start)
            text.skip_while(lambda byte: equals(is_delimiter[byte & index(255)].astype("int64"), 0))
            with code.when(start + int(skips_empty) <= text.start):
                parts.append(span(start, text.start))
            text.skip()
        code.set(counts[n], parts.length - before)


def split_into_bytes(code: Code, spans: Buffer, pool: Buffer, counts: Buffer, parts: Stream) -> None:
    with each_text(code, spans, pool) as (n, text):
        code.set(counts[n], text.length)
        with code.each(text.length) as at:
            parts.append(span(text.start + at, text.start + at + 1))


def split_like_python(
    code: Code, spans: Buffer, pool: Buffer, separator: Buffer, counts: Buffer, parts: Stream, *, most: int
) -> None:
    """Split at a separator, or if that is empty at runs of white space. Split at `most` places, unless negative."""
    by_spaces = not int(separator.shape[0])
    with each_text(code, spans, pool) as (n, text):
        before = code.cell(parts.length)
        may_split = parts.length - before < most if most >= 0 else tirx.const(True, "bool")
        if by_spaces and most:
            text.skip_while(is_space)
        start = code.cell(text.start)
        with code.repeat(tirx.all(text.start < text.end, may_split)):
            if by_spaces:
                text.skip_while(lambda byte: tirx.Not(is_space(byte)))
                parts.append(span(start, text.start))
                text.skip_while(is_space)
                code.set(start, text.start)
            else:
                with code.when(text.begins_with(Text.of(code, separator))) as is_found:
                    parts.append(span(start, text.start))
                    code.set(start, text.start + separator.shape[0])
                code.set(text.start, either(is_found, start, text.start + 1))
        with code.when(tirx.Not(may_split) if by_spaces else tirx.const(True, "bool")):
            parts.append(span(start, text.end))
        code.set(counts[n], parts.length - before)


def join(
    code: Code,
    spans: Buffer,
    pool: Buffer,
    starts: Buffer,
    counts: Buffer,
    separator: Buffer,
    results: Buffer,
    out: Stream,
) -> None:
    """Join each run of strings, which must lie within `spans`."""
    with code.each(starts.shape[0]) as n:
        start = code.cell(out.length)
        with code.each(code.cell(counts[n])) as k:
            with code.when(k > 0):
                Text.of(code, separator).copy_to(out)
            Text.of(code, pool, spans[starts[n] + k]).copy_to(out)
        code.set(results[n], span(start, out.length))


def ngrams(code: Code, *buffers: Buffer, widths: Sequence[int], pad_width: int, keeps_short: bool) -> None:
    """Join every window of each width over each row. A negative `pad_width` pads as far as a window can reach.

    With `keeps_short`, a row that is too short for every width is joined whole.
    """
    spans, pool, splits, separator, left, right, new_splits, results, out = buffers

    def add(first: Expr, length: Expr, width: Expr, padding: int) -> None:
        with code.each(code.cell(length + 2 * padding - width + 1)) as window:
            start = code.cell(out.length)
            with code.each(width) as k:
                at = code.cell(window + k - padding)
                for condition, filler in ((k > 0, separator), (at < 0, left), (at >= length, right)):
                    with code.when(condition):
                        Text.of(code, filler).copy_to(out)
                with code.when(between(at, 0, length - 1)):
                    Text.of(code, pool, spans[first + at]).copy_to(out)
            results.append(span(start, out.length))

    code.set(new_splits[index(0)], 0)
    with code.each(splits.shape[0] - 1) as row:
        first, length = code.cell(splits[row]), code.cell(splits[row + 1] - splits[row])
        # TensorFlow pads no row if all are empty.
        with code.when(spans.shape[0] > 0):
            for width in widths:
                add(first, length, index(width), width - 1 if pad_width < 0 else min(pad_width, width - 1))
        if keeps_short:
            with code.when(tirx.all(length > 0, equals(results.length, new_splits[row]))):
                add(first, length, length + 2 * pad_width, pad_width)
        code.set(new_splits[row + 1], results.length)
