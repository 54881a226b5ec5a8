"""Kernels whose results have data-dependent lengths. The same loops run twice: first to count, and then to write."""

from collections.abc import Callable, Sequence

from tvm import te, tirx
from tvm.ir import Expr

from ...sizes.symbolic import Extent, index
from .loops import Code, kernel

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
    counts: bool,
) -> list[te.Tensor]:
    """Define a kernel whose results are vectors. If it only `counts`, those that are `streams` become their lengths."""

    def run(code: Code, *buffers: tirx.Buffer) -> None:
        results = buffers[len(inputs) :]
        growing = {n: Stream(code, None if counts else results[n]) for n in streams}
        write(code, *buffers[: len(inputs)], *(growing.get(n, each) for n, each in enumerate(results)))
        for n, stream in growing.items() if counts else ():
            code.set(results[n][index(0)], stream.length)

    kinds = [((1,), "int64") if counts and n in streams else ((lengths[n],), each) for n, each in enumerate(dtypes)]
    return kernel(run, inputs, kinds)
