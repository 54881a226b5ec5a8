"""Convert between the forms of a ragged tensor's rows: their lengths, their splits, and each value's row and column."""

from tvm import tirx

from ...sizes.symbolic import index
from .loops import Code
from .streams import Stream

# Far beyond any memory, and yet no sum overflows.
_MAX_VALUES = 1 << 48


def expand(code: Code, lengths: tirx.Buffer, rows: Stream, columns: Stream) -> None:
    """List the row and the column of every value. A negative length counts as 0."""
    with code.each(lengths.shape[0]) as row:
        length = code.cell(tirx.min(lengths[row], _MAX_VALUES - rows.length))
        with code.each(length) as column:
            rows.append(row)
            columns.append(column)


def starts(code: Code, lengths: tirx.Buffer, results: tirx.Buffer) -> None:
    total = code.cell(0)
    with code.each(lengths.shape[0]) as row:
        code.set(results[row], total)
        code.set(total, total + lengths[row])


def are_splits(code: Code, splits: tirx.Buffer, total: tirx.Buffer, result: tirx.Buffer) -> None:
    """Tell whether a vector that is not empty leads from 0 up to `total`."""
    faults = code.cell(
        tirx.any(tirx.NE(splits[0], index(0)), tirx.NE(splits[splits.shape[0] - 1], total[0])).astype("int64")
    )
    with code.each(splits.shape[0] - 1) as row:
        code.set(faults, faults + (splits[row + 1] < splits[row]).astype("int64"))
    code.set(result[0], faults < 1)


def tally(code: Code, rows: tirx.Buffer, columns: tirx.Buffer, lengths: tirx.Buffer) -> None:
    """Number the values of each row in their order, and count them. `rows` must be in range, and need not be sorted."""
    code.fill(lengths, 0)
    with code.each(rows.shape[0]) as n:
        row = code.cell(rows[n])
        code.set(columns[n], lengths[row])
        code.set(lengths[row], lengths[row] + 1)
