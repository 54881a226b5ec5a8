"""Convert ops that read strings as text: UTF-8, case, regular expressions and decimal numbers."""

from __future__ import annotations

import functools
import unicodedata
from functools import partial

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir.folding import constant
from ...schedules.math.scalars import accumulator, is_float
from ...schedules.text import editing, numbers, patterns, unicode
from ...sizes.symbolic import at_least, product
from ..emit.builder import Tensor, cast, dtype, emit, like, shape
from ..emit.checks import require
from ..emit.data_dependent import require_none
from ..emit.registry import converter
from ..emit.strings import count, emit_text, from_array, literal, pool_of, rewritten
from ..emit.tensors import reshape
from ..emit.values import Strings
from ..graph import regex
from ..graph.quiet import tf
from ..graph.running import computed
from .ragged import checked_splits


def _require_utf8(*encodings: str) -> None:
    if others := [each for each in encodings if each.lower() not in ("utf-8", "utf8")]:
        raise Error(f"the encoding {others[0]!r} is not supported, only UTF-8")


def _replacement(errors: str, character: int) -> int | None:
    if not 0 <= character < unicode.CODE_POINTS:
        raise Error(f"replacement_char is out of range: {character}")
    return None if errors == "ignore" else character


@converter("UnicodeDecode", "UnicodeDecodeWithOffsets")
def decode(
    x: Strings,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: str = "int64",
) -> list[Tensor]:
    _require_utf8(input_encoding)
    replacement = _replacement(errors, replacement_char)
    write = partial(unicode.decode, replacement=replacement, replaces_controls=replace_control_characters)
    results = (count(x) + 1, "int64"), (1, "int64"), (None, "int32"), (None, "int64")
    splits, invalid, points, offsets = emit_text(write, [x], *results)
    if errors == "strict":
        require(emit(relax.op.equal(invalid, like(invalid, 0))), "a string is not valid UTF-8")
    return [cast(splits, Tsplits), points, offsets]


@converter("UnicodeEncode")
def encode(points: Tensor, splits: Tensor, *, errors: str, output_encoding: str, replacement_char: int) -> Strings:
    _require_utf8(output_encoding)
    write = partial(unicode.encode, replacement=_replacement(errors, replacement_char))
    splits = checked_splits(splits, shape(points)[0])
    results = (1, "int64"), (at_least(shape(splits)[0] - 1, 0), "int64"), (None, "uint8")
    invalid, spans, pool = emit_text(write, [points, splits], *results)
    if errors == "strict":
        require(emit(relax.op.equal(invalid, like(invalid, 0))), "a code point is out of range, or a surrogate")
    return Strings(spans, pool)


@converter("UnicodeTranscode")
def transcode(
    x: Strings,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Strings:
    splits, points, _ = decode(
        x,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
    )
    y = encode(points, splits, errors=errors, output_encoding=output_encoding, replacement_char=replacement_char)
    return Strings(reshape(y.spans, shape(x.spans)), y.pool)


@converter("StringLower", "StringUpper")
def change_case(x: Strings, *, op: str, encoding: str) -> Strings:
    lower = op == "StringLower"
    if not encoding:
        return rewritten(partial(editing.change_case, lower=lower), x)
    _require_utf8(encoding)
    return rewritten(partial(unicode.change_case, lower=lower), x, *(constant(each, "int32") for each in _cases(lower)))


@functools.cache
def _cases(lower: bool) -> list[np.ndarray]:
    """Return the tables of `unicode.change_case`, as TensorFlow's own release of Unicode has them."""
    # The first two planes have all letters with case. Later ones only add marks and tags, which are ignored.
    later = (n for n in range(0x20000, unicode.CODE_POINTS) if unicodedata.category(chr(n)) in ("Mn", "Cf"))
    points = np.array([*range(1, 0xD800), *range(0xE000, 0x20000), *later])
    texts = [f"{chr(n)} {chr(n)}\u03a3 a{chr(n)}\u03a3" for n in points]
    change = tf.strings.lower if lower else tf.strings.upper
    results = [each.decode() for each in computed(lambda: change(texts, encoding="utf-8"))]
    changed = {
        int(n): new for n, text in zip(points, results, strict=True) if (new := text.split(" ")[0] or " ") != chr(n)
    }
    rows = [[*map(ord, new.ljust(unicode.MAX_EXPANSION, "\0"))] for new in ("", *changed.values())]
    cased, after_letter = np.zeros((2, unicode.CODE_POINTS), bool)
    cased[points] = [chr(unicode.FINAL_SIGMA) + " a" in text for text in results]
    after_letter[points] = [ord(text[-1]) == unicode.FINAL_SIGMA for text in results]
    return [np.array([-1, *changed]), np.array(rows), _ends(cased), _ends(after_letter & ~cased)]


def _ends(members: np.ndarray) -> np.ndarray:
    """Return where each range of a set starts and stops."""
    return np.flatnonzero(np.diff(members, prepend=False))


def _tables(parsed: regex.Regex) -> list[Tensor]:
    """Return the constants of a `patterns.Pattern`."""
    ranges, first = list(map(_ends, parsed.classes)), parsed.classes[0]
    may_start = np.append(first[:0x80], [first[0x80:].any()] * 0x80)
    splits = np.cumsum([0, *map(len, ranges)])
    return [
        *(constant(x, "int64") for x in (np.concatenate(ranges), splits, parsed.repeats)),
        constant(may_start, "uint8"),
    ]


@converter("StaticRegexReplace")
def replace(x: Strings, *, pattern: bytes, rewrite: bytes, replace_global: bool) -> Strings:
    literals, pieces = (parsed := regex.parse(pattern)).pieces(rewrite)
    edit = partial(patterns.replace, pieces=pieces, once=not replace_global)
    may_grow = len(literals) > len(parsed.classes) or any(is_group for is_group, _, _ in pieces)
    return rewritten(edit, x, pool_of(literals), *_tables(parsed), scratch=len(parsed.classes) + 1, may_grow=may_grow)


@converter("RegexReplace")
def replace_given(x: Strings, pattern: Strings, rewrite: Strings, *, replace_global: bool) -> Strings:
    given = literal(pattern, "the pattern"), literal(rewrite, "the replacement")
    return replace(x, pattern=given[0], rewrite=given[1], replace_global=replace_global)


@converter("StaticRegexFullMatch")
def full_match(x: Strings, *, pattern: bytes) -> Tensor:
    parsed = regex.parse(pattern)
    results = (len(parsed.classes) + 1, "int64"), (count(x), "bool")
    return reshape(emit_text(patterns.full_match, [x, *_tables(parsed)], *results)[1], shape(x.spans))


@converter("AsString", on_strings=True)
def same_string(x: Strings) -> Strings:
    return x


@converter("AsString")
def as_string(x: Tensor, *, precision: int = -1, width: int = -1, fill: str = "") -> Strings:
    if dtype(x) == "bool":
        words = from_array(np.array([b"false", b"true"], object))
        return Strings(emit(relax.op.take(words.spans, cast(x, "int64"), 0)), words.pool)
    if dtype(x) == "float64" or fill not in ("", " ", "0"):
        raise Error(
            "float64 is not supported" if dtype(x) == "float64" else f"attribute fill={fill!r} is not supported"
        )
    if precision > (numbers.MAX_PRECISION if is_float(dtype(x)) else -1):
        raise Error(f"attribute precision={precision} is not supported for {dtype(x)}")
    places = 0 if not is_float(dtype(x)) else 6 if precision < 0 else precision
    wide = cast(x, accumulator(dtype(x)) if is_float(dtype(x)) or dtype(x) == "uint64" else "int64")
    results = (numbers.MAX_DIGITS, "int64"), (product(shape(x)), "int64"), (None, "uint8")
    _, spans, pool = emit_text(partial(numbers.format_each, precision=places, width=width, fill=fill), [wide], *results)
    return Strings(reshape(spans, shape(x)), pool)


@converter("StringToNumber")
def to_number(x: Strings, *, out_type: str) -> Tensor:
    if out_type not in ("float32", "int32", "int64"):
        raise Error(f"attribute out_type={out_type!r} is not supported")
    values, are_valid = emit_text(numbers.parse_each, [x], (count(x), out_type), (count(x), "bool"))
    require_none(emit(relax.op.logical_not(are_valid)), f"the string at this index is not a decimal {out_type}")
    return reshape(values, shape(x.spans))
