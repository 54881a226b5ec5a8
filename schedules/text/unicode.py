"""Decode and encode UTF-8, and change the case of any letter."""

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...sizes.symbolic import index
from ..serial.loops import Code
from ..serial.streams import Stream
from .spans import Text, between, count_not_above, each_text, either, equals, span

# One more than the last code point.
CODE_POINTS = 0x110000
REPLACEMENT, SIGMA, FINAL_SIGMA = 0xFFFD, 0x3A3, 0x3C2
# Changing the case of one character gives at most this many.
MAX_EXPANSION = 3


def next_code_point(text: Text, *, like_re2: bool = False) -> Expr:
    """Read one character of a text that is not empty, or else -1 for the longest start of one, as ICU does.

    RE2 also lets surrogates and overlong forms through, of which the latter become `CODE_POINTS`.
    """
    code = text.code
    point = code.cell(text.byte())
    text.skip()
    with code.when(point >= 0x80):
        lead = code.cell(point)
        size = code.cell(either(between(lead, 0xC2, 0xF4), either(lead < 0xE0, 1, either(lead < 0xF0, 2, 3)), 0))
        left, low, high = code.cell(size), code.cell(0x80), code.cell(0xBF)
        if not like_re2:
            code.set(low, either(equals(lead, 0xE0), 0xA0, either(equals(lead, 0xF0), 0x90, low)))
            code.set(high, either(equals(lead, 0xED), 0x9F, either(equals(lead, 0xF4), 0x8F, high)))
        code.set(point, either(size > 0, lead & (index(0x3F) >> size), -1))
        with code.repeat(left > 0):
            byte = code.cell(text.peek())
            with code.when(between(byte, low, high)) as fits:
                text.skip()
                code.set(low, 0x80)
                code.set(high, 0xBF)
            code.set(point, either(fits, point * 64 + (byte - 0x80), -1))
            code.set(left, either(fits, left - 1, 0))
        if like_re2:
            is_overlong = between(point, 0, either(size > 2, 0xFFFF, either(size > 1, 0x7FF, 0)))
            code.set(point, either(is_overlong, CODE_POINTS, point))
    return point


def append_code_point(code: Code, point: Expr, out: Stream) -> None:
    size = code.cell(either(point < 0x80, 0, either(point < 0x800, 1, either(point < 0x10000, 2, 3))))
    out.append((point >> (size * 6)) | either(size > 0, index(0xFF80) >> size, 0) & index(0xFF))
    with code.each(size) as n:
        out.append((point >> ((size - 1 - n) * 6)) & index(0x3F) | index(0x80))


def decode(code: Code, *buffers: Buffer, replacement: int | None, replaces_controls: bool) -> None:
    """List code points with their offsets, and count the invalid ones. Without a `replacement`, those are left out."""
    spans, pool, splits, invalid, points, offsets = buffers
    code.set(splits[index(0)], 0)
    code.fill(invalid, 0)
    with each_text(code, spans, pool) as (n, text):
        first = code.cell(text.start)
        with code.repeat(text.start < text.end):
            offset, point = code.cell(text.start - first), next_code_point(text)
            code.set(invalid[index(0)], invalid[index(0)] + either(point < 0, 1, 0))
            code.set(point, either(point < 0x20 * replaces_controls, -1 if replacement is None else replacement, point))
            with code.when(point >= 0):
                points.append(point)
                offsets.append(offset)
        code.set(splits[n + 1], points.length)


def encode(code: Code, *buffers: Buffer, replacement: int | None) -> None:
    """Encode each row of code points, and count the invalid ones. Without a `replacement`, those are left out."""
    points, splits, invalid, results, out = buffers
    code.fill(invalid, 0)
    with code.each(results.shape[0]) as row:
        start = code.cell(out.length)
        with code.each(code.cell(splits[row + 1] - splits[row])) as n:
            point = code.cell(points[splits[row] + n].astype("int64"))
            with code.when(tirx.Not(tirx.any(between(point, 0, 0xD7FF), between(point, 0xE000, CODE_POINTS - 1)))):
                code.set(invalid[index(0)], invalid[index(0)] + 1)
                code.set(point, -1 if replacement is None else replacement)
            with code.when(point >= 0):
                append_code_point(code, point, out)
        code.set(results[row], span(start, out.length))


def change_case(
    text: Text, out: Stream, letters: Buffer, changed: Buffer, cased: Buffer, ignored: Buffer, *, lower: bool
) -> None:
    """Replace sorted `letters`, which begin with -1, by their rows of `changed`, which are filled up with 0.

    A capital sigma is final after a cased letter and before none, apart from characters that are ignored. Those two
    sets come as the sorted ends of their ranges.
    """
    code = text.code

    def is_in(ranges: Buffer, point: Expr) -> Expr:
        return equals(count_not_above(code, ranges, 0, ranges.shape[0], point) & index(1), 1)

    def follows(state: Expr, point: Expr) -> None:
        with code.when(tirx.Not(is_in(ignored, point))):
            code.set(state, either(is_in(cased, point), 1, 0))

    is_after_letter = code.cell(0)
    # TensorFlow ends the string at its first zero.
    with code.repeat(text.peek() > 0):
        point = next_code_point(text)
        code.set(point, either(point < 0, REPLACEMENT, point))
        if lower:
            with code.when(tirx.all(equals(point, SIGMA), is_after_letter > 0)):
                rest, is_before_letter = text.part(text.start, text.end), code.cell(-1)
                with code.repeat(tirx.all(rest.peek() > 0, is_before_letter < 0)):
                    follows(is_before_letter, next_code_point(rest))
                code.set(point, either(is_before_letter > 0, SIGMA, FINAL_SIGMA))
            follows(is_after_letter, point)
        row = code.cell(count_not_above(code, letters, 0, letters.shape[0], point) - 1)
        with code.each(MAX_EXPANSION) as n:
            is_letter = equals(letters[row].astype("int64"), point)
            new = code.cell(
                either(is_letter, changed[row * MAX_EXPANSION + n].astype("int64"), either(n > 0, 0, point))
            )
            with code.when(new > 0):
                append_code_point(code, new, out)
