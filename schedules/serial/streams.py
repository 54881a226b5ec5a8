"""Kernels whose results have data-dependent lengths. The same loops can count them, and write them."""

from collections.abc import Callable, Sequence

from tvm import te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import Extent
from .loops import Code, Result, kernel

# Takes a `Code`, the inputs' buffers, and then for each result its buffer, or its `Stream`.
Writer = Callable[..., None]


class Stream:
    """A vector to which a kernel appends. Without a buffer, it only counts."""

    def __init__(self, code: Code, buffer: tirx.Buffer | None) -> None:
        self._code, self._buffer, self.length = code, buffer, code.cell(0)

    def append(self, value: Extent) -> None:
        if self._buffer is not None:
            self._code.set(self._buffer[self.length], value)
        self._code.set(self.length, self.length + 1)


def with_streams(
    inputs: Sequence[te.Tensor],
    lengths: Sequence[Expr],
    *,
    write: Writer,
    dtypes: Sequence[str],
    streams: Sequence[int],
    writes: bool,
) -> list[te.Tensor]:
    """Define a kernel whose results are vectors, followed by the length that each of its `streams` reached."""

    def run(code: Code, *buffers: tirx.Buffer) -> None:
        results, totals = buffers[len(inputs) :][: len(dtypes)], buffers[len(inputs) + len(dtypes) :]
        growing = {n: Stream(code, results[n] if writes else None) for n in streams}
        write(code, *buffers[: len(inputs)], *(growing.get(n, each) for n, each in enumerate(results)))
        for total, stream in zip(totals, growing.values(), strict=True):
            code.set(total[()], stream.length)

    kinds: list[Result] = [((length,), dtype) for length, dtype in zip(lengths, dtypes, strict=True)]
    return kernel(run, inputs, kinds + [((), "int64")] * len(streams))
