"""Write numbers in decimal, and read them."""

import math

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...sizes.symbolic import index
from ..math import elementwise
from ..math.scalars import is_float, like, reinterpret
from ..serial.loops import Code
from .spans import Text, between, each_text, either, equals, is_space, span

# With more decimal places, a float32 fraction times the power of ten would not be exact in float64.
MAX_PRECISION = 12
# For the 39 digits of the largest float32, and those places.
MAX_DIGITS = 64
# Further digits of a float are beyond float64.
_MAX_MANTISSA = 10**17


def format_each(code: Code, *buffers: Buffer, precision: int, width: int, fill: str) -> None:
    """Write integers, or float32 with `precision` decimal places, as printf does. `digits` is scratch."""
    numbers, digits, results, out = buffers
    ten = tirx.const(10, "uint64")
    with code.each(numbers.shape[0]) as n:
        start, count, special = code.cell(out.length), code.cell(0), code.cell(0)

        def push(number: Expr, least: int) -> None:
            """Add at least so many digits, from the lowest up."""
            rest, end = code.cell(number.astype("uint64")), code.cell(count + least)
            with code.repeat(tirx.any(count < end, elementwise.greater(rest, like(rest, 0)))):
                code.set(digits[count], tirx.truncmod(rest, ten))
                code.set(rest, tirx.truncdiv(rest, ten))
                code.set(count, count + 1)

        if is_float(str(numbers.dtype)):
            is_negative = reinterpret(numbers[n], "int32") < 0
            size, doublings = code.cell(elementwise.absolute(numbers[n]).astype("float64")), code.cell(0)
            code.set(special, either(elementwise.is_nan(size), 1, either(elementwise.is_inf(size), 2, 0)))
            code.set(size, elementwise.select(special > 0, like(size, 0), size))
            with code.repeat(elementwise.greater(size, like(size, 2.0**62))):
                code.set(size, elementwise.multiply(size, like(size, 0.5)))
                code.set(doublings, doublings + 1)
            whole = code.cell(elementwise.floor(size) if precision else elementwise.round_to_even(size))
            scaled = elementwise.multiply(elementwise.subtract(size, whole), like(size, 10**precision))
            fraction = code.cell(elementwise.round_to_even(scaled).astype("int64") if precision else 0)
            push(tirx.truncmod(fraction, index(10**precision)), precision)
            push(whole.astype("int64") + tirx.truncdiv(fraction, index(10**precision)), 1)
            with code.each(doublings):
                carry = code.cell(0)
                with code.each(code.cell(count)) as k:
                    code.set(carry, carry + 2 * digits[k])
                    code.set(digits[k], tirx.truncmod(carry, index(10)))
                    code.set(carry, tirx.truncdiv(carry, index(10)))
                push(carry, 0)
        else:
            is_negative = elementwise.less(numbers[n], like(numbers[n], 0))
            push(elementwise.absolute(numbers[n]), 1)

        sign = code.cell(either(is_negative, 1, 0))
        missing = code.cell(width - sign - either(special > 0, 3, count + int(precision > 0)))
        zeros = code.cell(either(special > 0, 0, tirx.max(missing, index(0))) if fill == "0" else 0)
        for repeats, character in ((code.cell(missing - zeros), " "), (sign, "-"), (zeros, "0")):
            with code.each(repeats):
                out.append(ord(character))
        with code.when(special > 0):
            for pair in zip(b"nan", b"inf", strict=True):
                out.append(either(equals(special, 1), *pair))
        with code.each(code.cell(either(special > 0, 0, count))) as k:
            with code.when(equals(count - k, precision)):
                out.append(ord("."))
            out.append(digits[count - 1 - k] + ord("0"))
        code.set(results[n], span(start, out.length))


def parse_each(code: Code, spans: Buffer, pool: Buffer, results: Buffer, are_valid: Buffer) -> None:
    """Read decimal numbers with white space around them: integers that fit, or float32 by way of float64."""
    dtype = str(results.dtype)
    with each_text(code, spans, pool) as (n, text):
        text.skip_while(is_space)
        # TensorFlow takes a plus sign only before a float.
        is_negative = _sign(text, "+" * is_float(dtype))
        value, is_valid = (_real if is_float(dtype) else _integer)(text, is_negative, dtype)
        code.set(results[n], value)
        text.skip_while(is_space)
        code.set(are_valid[n], tirx.all(is_valid, text.start >= text.end))


def _takes(text: Text, characters: str) -> Expr:
    """Skip the next byte if it is one of these, and tell whether it was."""
    found = text.code.cell(
        either(tirx.any(tirx.const(False, "bool"), *(equals(text.peek(), ord(each)) for each in characters)), 1, 0)
    )
    text.skip(found)
    return found > 0


def _sign(text: Text, plus: str = "+") -> Expr:
    is_negative = _takes(text, "-")
    with text.code.when(tirx.Not(is_negative)):
        _takes(text, plus)
    return is_negative


def _digits(text: Text, value: Expr, limit: int) -> tuple[Expr, Expr]:
    """Add digits to a uint64 while it is below `limit`. Return how many were read, and how many of them left out."""
    code = text.code
    count, dropped = code.cell(0), code.cell(0)
    with code.repeat(between(text.peek(), ord("0"), ord("9"))):
        with code.when(elementwise.less(value, like(value, limit))) as fits:
            code.set(value, value * like(value, 10) + (text.byte() - ord("0")).astype("uint64"))
        code.set(dropped, dropped + either(fits, 0, 1))
        code.set(count, count + 1)
        text.skip()
    return count, dropped


def _integer(text: Text, is_negative: Expr, dtype: str) -> tuple[Expr, Expr]:
    size = text.code.cell(tirx.const(0, "uint64"))
    count, dropped = _digits(text, size, 10**18)
    limit = elementwise.add(like(size, np.iinfo(dtype).max), either(is_negative, 1, 0).astype("uint64"))
    value = elementwise.select(is_negative, elementwise.negative(size), size)
    return value, tirx.all(count > 0, dropped < 1, elementwise.less_equal(size, limit))


def _real(text: Text, is_negative: Expr, dtype: str) -> tuple[Expr, Expr]:
    code = text.code
    mantissa, exponent, power = (code.cell(tirx.const(0, each)) for each in ("uint64", "uint64", "int64"))
    count, dropped = _digits(text, mantissa, _MAX_MANTISSA)
    code.set(power, dropped)
    with code.when(_takes(text, ".")):
        places, dropped = _digits(text, mantissa, _MAX_MANTISSA)
        code.set(power, power - places + dropped)
        code.set(count, count + places)
    with code.when(count > 0), code.when(_takes(text, "eE")):
        sign = either(_sign(text), -1, 1)
        code.set(count, _digits(text, exponent, 10**9)[0])
        code.set(power, power + sign * exponent.astype("int64"))
    # Beyond these powers every float32 is 0 or infinite.
    scale, size = code.cell(tirx.const(1, "float64")), code.cell(mantissa.astype("float64"))
    with code.each(code.cell(tirx.min(tirx.max(power, -power), index(100)))):
        code.set(scale, elementwise.multiply(scale, like(scale, 10)))
    code.set(size, elementwise.select(power < 0, elementwise.divide(size, scale), elementwise.multiply(size, scale)))
    first = code.cell(text.start)
    for word, value in (("infinity", math.inf), ("inf", math.inf), ("nan", math.nan)):
        with code.when(count < 1):
            rest = text.part(first, text.end)
            with code.when(tirx.all(*(_takes(rest, letter + letter.upper()) for letter in word))):
                code.set(size, like(size, value))
                code.set(count, 1)
                code.set(text.start, rest.start)
    return elementwise.select(is_negative, elementwise.negative(size), size), count > 0
