"""Match and replace a sequence of character classes, each of which may repeat."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...sizes.symbolic import index
from ..serial.loops import Code
from ..serial.streams import Stream
from .spans import Text, count_not_above, each_text, either, equals
from .unicode import next_code_point


class Pattern(NamedTuple):
    # For all classes in turn, the sorted ends of their ranges of code points; and where those of each class start.
    ranges: Buffer
    splits: Buffer
    # Whether each class repeats. One that does shares no character with the next, so nothing need be tried again.
    repeats: Buffer
    # Whether a match may start with each byte.
    may_start: Buffer
    # Scratch: where each class began to match, and where the last ended.
    marks: Buffer

    def match(self, text: Text) -> Expr:
        """Tell whether the text begins with a match."""
        code, count = text.code, self.repeats.shape[0]
        rest, current, found = text.part(text.start, text.end), code.cell(0), code.cell(0)
        code.set(self.marks[index(0)], rest.start)
        with code.repeat(tirx.all(current >= 0, current < count)):
            before, is_member = code.cell(rest.start), code.cell(0)
            with code.when(rest.start < rest.end):
                point = next_code_point(rest, like_re2=True)
                below = count_not_above(code, self.ranges, self.splits[current], self.splits[current + 1], point)
                code.set(is_member, below & index(1))
            code.set(rest.start, either(is_member > 0, rest.start, before))
            code.set(found, found + is_member)
            with code.when(tirx.any(is_member < 1, self.repeats[current] < 1)):
                code.set(self.marks[current + 1], rest.start)
                code.set(current, either(found > 0, current + 1, -1))
                code.set(found, 0)
        return equals(current, count)


def full_match(code: Code, spans: Buffer, pool: Buffer, *buffers: Buffer) -> None:
    *tables, results = buffers
    pattern = Pattern(*tables)
    with each_text(code, spans, pool) as (n, text):
        code.set(results[n], 0)
        with code.when(pattern.match(text)):
            code.set(results[n], equals(pattern.marks[pattern.repeats.shape[0]], text.end))


def replace(
    text: Text, out: Stream, literals: Buffer, *tables: Buffer, pieces: Sequence[tuple[bool, int, int]], once: bool
) -> None:
    """Replace matches by `pieces`. Each is a range of `literals`, or if flagged, what a range of classes matched."""
    code, pattern = text.code, Pattern(*tables)
    done = code.cell(0)
    with code.repeat(text.start < text.end):
        is_match, byte = code.cell(0), code.cell(text.byte())
        with code.when(tirx.all(pattern.may_start[byte].astype("int64") > 0, done < 1)):
            code.set(is_match, pattern.match(text))
        with code.when(is_match < 1):
            out.append(byte)
            text.skip()
        with code.when(is_match > 0):
            for is_group, first, end in pieces:
                source = text if is_group else Text.of(code, literals)
                source.part(*(pattern.marks[index(n)] if is_group else n for n in (first, end))).copy_to(out)
            code.set(text.start, pattern.marks[pattern.repeats.shape[0]])
            code.set(done, int(once))
