"""TensorFlow's hashes of strings, to the bit, and the search of a constant hash table."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...sizes.symbolic import Extent, index
from ..math import elementwise
from ..math.opaque import Formula
from ..serial.loops import Code
from .spans import Text, between, each_text, either

# An odd number whose bits show no pattern: 2**64 divided by the golden ratio.
SCRAMBLER = 0x9E3779B97F4A7C15
SHORT_BYTES = 7
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MURMUR = 0xC6A4A7935BD1E995
_SIP_START = b"somepseudorandomlygeneratedbytes"


@dataclass(frozen=True, eq=False)
class Word:
    """An unsigned 64-bit number whose arithmetic wraps. Each result gets a cell, so no expression grows."""

    code: Code
    bits: Expr

    @classmethod
    def of(cls, code: Code, value: Extent) -> Word:
        return cls(code, code.cell(_signed(value)))

    def _with(self, function: Formula, other: Word | int) -> Word:
        return Word.of(self.code, function(self.bits, other.bits if isinstance(other, Word) else _signed(other)))

    def __add__(self, other: Word | int) -> Word:
        return self._with(elementwise.add, other)

    def __mul__(self, other: Word | int) -> Word:
        return self._with(elementwise.multiply, other)

    def __xor__(self, other: Word | int) -> Word:
        return self._with(operator.xor, other)

    def __and__(self, other: int) -> Word:
        return self._with(operator.and_, other)

    def __lshift__(self, count: int) -> Word:
        return self._with(operator.lshift, count)

    def __rshift__(self, count: int) -> Word:
        return self._with(operator.rshift, count) & (1 << 64 - count) - 1

    def rotated(self, count: int) -> Word:
        """Rotate to the right."""
        return (self >> count)._with(operator.or_, self << 64 - count)

    def mixed(self) -> Word:
        return self ^ self >> 47


def _signed(value: Extent) -> Expr:
    return index((value + (1 << 63)) % (1 << 64) - (1 << 63) if isinstance(value, int) else value)


def _read(text: Text, offset: Extent, count: int = 8) -> Word:
    return Word.of(text.code, text.little_endian(offset, count))


def _update(cells: Sequence[Word], values: Sequence[Word]) -> None:
    for cell, value in zip(cells, [each + 0 for each in values], strict=True):
        cell.code.set(cell.bits, value.bits)


def _pair(u: Word, v: Word, factor: Word) -> Word:
    return ((v ^ ((u ^ v) * factor).mixed()) * factor).mixed() * factor


def fingerprint(text: Text) -> Word:
    """Compute FarmHash's Fingerprint64 (Pike, 2014), which has a formula for each range of lengths."""
    code, count = text.code, text.code.cell(text.length)
    length, result = Word(code, count), Word.of(code, _K2)
    factor = length * 2 + _K2

    def quartet(a: Word, b: Word, c: Word, d: Word, salt: Word | int) -> tuple[Word, Word]:
        first = (a + b).rotated(43) + c.rotated(30) + d
        return first, _pair(first, a + (b + salt).rotated(18) + c, factor)

    with code.when(between(count, 1, 3)):
        y, z = _read(text, 0, 1) + (_read(text, count >> 1, 1) << 8), length + (_read(text, count - 1, 1) << 2)
        _update([result], [(y * _K2 ^ z * _K0).mixed() * _K2])
    with code.when(between(count, 4, 7)):
        _update([result], [_pair(length + (_read(text, 0, 4) << 3), _read(text, count - 4, 4), factor)])
    with code.when(between(count, 8, 16)):
        a, b = _read(text, 0) + _K2, _read(text, count - 8)
        _update([result], [_pair(b.rotated(37) * factor + a, (a.rotated(25) + b) * factor, factor)])
    with code.when(between(count, 17, 64)):
        a = _read(text, 0) * Word.of(code, either(count > 32, _signed(_K2), _signed(_K1)))
        y, z = quartet(a, _read(text, 8), _read(text, count - 8) * factor, _read(text, count - 16) * _K2, _K2)
        _update([result], [z])
        with code.when(count > 32):
            ends = (y + _read(text, count - 32)) * factor, (z + _read(text, count - 24)) * factor
            _update([result], quartet(_read(text, 16) * factor, _read(text, 24), *ends, a)[1:])
    with code.when(count > 64):
        _update([result], [_long_fingerprint(text, count)])
    return result


def _long_fingerprint(text: Text, count: Expr) -> Word:
    """Mix in blocks of 64 bytes. The last ends with the text, and has a multiplier of its own."""
    code, seeded = text.code, Word.of(text.code, 81) * _K1 + 113
    state = [Word.of(code, 81) * _K2 + _read(text, 0), seeded, (seeded * _K2 + 113).mixed() * _K2]
    state += [Word.of(code, 0) for _ in range(4)]
    (x, y, z, v, v2, w, w2), factor, weight = state, Word.of(code, _K1), Word.of(code, 1)

    def weak(words: Sequence[Word], a: Word, b: Word) -> list[Word]:
        begun = a + words[0]
        total = begun + words[1] + words[2]
        return [total + words[3], (b + begun + words[3]).rotated(21) + total.rotated(44) + begun]

    with code.repeat(text.start < text.end):
        with code.when(text.length <= 64):
            tail = w + Word.of(code, (count - 1) & 63)
            _update([factor, weight, v, w], [((z & 0xFF) << 1) + _K1, Word.of(code, 9), v + tail, tail * 2 + v])
            code.set(text.start, text.end - 64)
        words = [_read(text, 8 * n) for n in range(8)]
        new_x = (x + y + v + words[1]).rotated(37) * factor ^ w2 * weight
        new_y = (y + v2 + words[6]).rotated(42) * factor + v * weight + words[5]
        new_z = (z + w).rotated(33) * factor
        pairs = *weak(words[:4], v2 * factor, new_x + w), *weak(words[4:], new_z + w2, new_y + words[2])
        _update(state, [new_z, new_y, new_x, *pairs])
        text.skip(64)
    return _pair(_pair(v, w, factor) + y.mixed() * _K0 + z, _pair(v2, w2, factor) + x, factor)


def sip_hash(text: Text, key: Sequence[int]) -> Word:
    """Compute SipHash-2-4 (Aumasson and Bernstein, 2012) with a key of two words."""
    code, top = text.code, Word.of(text.code, text.length) << 56
    state = [Word.of(code, int.from_bytes(_SIP_START[8 * n : 8 * n + 8]) ^ key[n % 2]) for n in range(4)]

    def rounds(count: int) -> None:
        with code.each(count):
            a, b, c, d = state
            for first, second in ((13, 16), (17, 21)):
                a, c = a + b, c + d
                a, b, c, d = c, b.rotated(64 - first) ^ a, a.rotated(32), d.rotated(64 - second) ^ c
            _update(state, [a, b, c, d])

    with code.repeat(text.start <= text.end):
        word = _next_word(text)
        with code.when(text.start > text.end):
            _update([word], [word ^ top])
        _update(state[3:], [state[3] ^ word])
        rounds(2)
        _update(state[:1], [state[0] ^ word])
    _update(state[2:3], [state[2] ^ 0xFF])
    rounds(4)
    return state[0] ^ state[1] ^ state[2] ^ state[3]


def murmur_hash(text: Text) -> Word:
    """Compute MurmurHash64A (Appleby, 2008) with TensorFlow's seed."""
    code = text.code
    result = Word.of(code, text.length) * _MURMUR ^ 0xDECAFCAFFE
    with code.repeat(text.start < text.end):
        word = _next_word(text)
        with code.when(text.start <= text.end):
            _update([word], [(word * _MURMUR).mixed() * _MURMUR])
        _update([result], [(result ^ word) * _MURMUR])
    return (result.mixed() * _MURMUR).mixed()


def _next_word(text: Text) -> Word:
    """Read eight bytes, which are zeros beyond the end."""
    code, word = text.code, Word.of(text.code, 0)
    with code.each(code.cell(tirx.min(text.length, index(8)))) as n:
        code.set(word.bits, word.bits | text.byte(n) << n * 8)
    text.skip(8)
    return word


def hash_each(code: Code, spans: Buffer, pool: Buffer, results: Buffer, *, function: Formula) -> None:
    with each_text(code, spans, pool) as (n, text):
        code.set(results[n], function(text).bits)


def chain(code: Code, firsts: Buffer, seconds: Buffer, results: Buffer) -> None:
    """Combine pairs of fingerprints, as TensorFlow's FingerprintCat64 does."""
    with code.each(results.shape[0]) as n:
        first, second = Word.of(code, firsts[n]), Word.of(code, seconds[n])
        total = (first ^ _MURMUR ^ (second * _MURMUR).mixed() * _MURMUR) * _MURMUR
        code.set(results[n], (total.mixed() * _MURMUR).mixed().bits)


def table_key(text: Text) -> Word:
    """Return a short string's bytes under its length, which need no comparing, or else a negative fingerprint."""
    code, count = text.code, text.code.cell(text.length)
    key = Word.of(code, count << 8 * SHORT_BYTES)
    with code.when(between(count, 1, SHORT_BYTES)):
        # Without a loop, whose end would be mispredicted.
        word = functools.reduce(operator.or_, (text.byte(tirx.min(count - 1, n)) << 8 * n for n in range(SHORT_BYTES)))
        code.set(key.bits, key.bits | word & (index(1) << count * 8) - 1)
    with code.when(count > SHORT_BYTES):
        code.set(key.bits, fingerprint(text).bits | _signed(1 << 63))
    return key


def search(code: Code, wanted: Buffer, keys: Buffer, buckets: Buffer, *buffers: Buffer) -> None:
    """Find the position of each number among `keys`, or else give the number of keys.

    Keys are sorted by bucket, which is the top bits of their product with `SCRAMBLER`, and `buckets` has the splits.
    Where the numbers are from `table_key`, the spans and pools of both sides follow, to compare the long strings.
    """
    *strings, results = buffers
    shift = 65 - (int(buckets.shape[0]) - 1).bit_length()
    with code.each(wanted.shape[0]) as n:
        bucket = (Word.of(code, wanted[n]) * SCRAMBLER >> shift).bits
        at, end = (code.cell(buckets[bucket + side].astype("int64")) for side in (0, 1))
        found = code.cell(keys.shape[0])
        with code.repeat(at < end):
            is_found = code.cell(either(elementwise.equal(keys[at], wanted[n]), 1, 0))
            if strings:
                spans, pool, key_spans, key_pool = strings
                with code.when(tirx.all(is_found > 0, wanted[n] < 0)):
                    code.set(is_found, Text.of(code, pool, spans[n]).is_same(Text.of(code, key_pool, key_spans[at])))
            code.set(found, either(is_found > 0, at, found))
            code.set(at, either(is_found > 0, end, at + 1))
        code.set(results[n], found)
