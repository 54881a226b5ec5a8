"""A builder of hand-written TIR loops, for data-dependent control flow. They run on one thread on any target."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import te, tirx
from tvm.ir import Expr, TensorLoad, Var

from ...sizes.symbolic import Extent, index
from ..math.elementwise import greater_equal, less, logical_and, select
from ..math.scalars import dtype_of

# The shape and dtype of a result.
Result = tuple[Sequence[Extent], str]


class Code:
    """A builder that collects statements in call order. Inside a `with`, they go to that loop or branch."""

    def __init__(self) -> None:
        self._cells: list[tirx.Stmt] = []
        self._statements: list[tirx.Stmt] = []

    def cell(self, value: Extent) -> TensorLoad:
        """Declare a mutable scalar. As an expression, it reads whatever was last `set`."""
        buffer = tirx.decl_buffer((index(1),), dtype_of(index(value)), "cell", scope="local", layout=None)
        self._cells.append(tirx.AllocBuffer(buffer))
        self.set(buffer[index(0)], value)
        return buffer[index(0)]

    def set(self, element: TensorLoad, value: Extent) -> None:
        self._statements.append(tirx.BufferStore(element.source, index(value).astype(element.ty), element.indices))

    @contextmanager
    def each(self, count: Extent) -> Iterator[Var]:
        counter = Var("i", "int64")
        with self._within(lambda body: tirx.For(counter, index(0), index(count), tirx.ForKind.SERIAL, body)):
            yield counter

    @contextmanager
    def when(self, condition: Expr) -> Iterator[Expr]:
        """Emit a branch, and yield whether it is taken, which may also be read after it."""
        # A cell is needed: only a store can hold opaque intrinsics, and the simplifier must not assume what may change.
        holds = self.cell(condition.astype("int32"))
        is_taken = tirx.NE(holds, tirx.const(0, "int32"))
        with self._within(lambda body: tirx.IfThenElse(is_taken, body, None)):
            yield is_taken

    @contextmanager
    def repeat(self, condition: Expr) -> Iterator[None]:
        """Emit a `while` loop, which runs for as long as `condition` holds."""
        holds = self.cell(condition.astype("int32"))
        with self._within(lambda body: tirx.While(tirx.NE(holds, tirx.const(0, "int32")), body)):
            yield
            self.set(holds, condition)

    def bisect(self, first: Extent, end: Extent, is_passed: Callable[[Expr], Expr]) -> Expr:
        """Return the first position up to `end` that is not passed. Those that are must all come before it."""
        low, high = self.cell(first), self.cell(end)
        with self.repeat(less(low, high)):
            middle = self.cell((low + high) >> index(1))
            self.set(low, select(is_passed(middle), middle + 1, low))
            self.set(high, select(less(middle, low), high, middle))
        return low

    def fill(self, buffer: tirx.Buffer, value: Extent, at: Sequence[Expr] = ()) -> None:
        if len(at) == len(buffer.shape):
            self.set(buffer[tuple(at)], value)
            return
        with self.each(buffer.shape[len(at)]) as i:
            self.fill(buffer, value, [*at, i])

    def finished(self) -> tirx.Stmt:
        return tirx.stmt_seq(*self._cells, *self._statements)

    @contextmanager
    def _within(self, enclose: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        outside, self._statements = self._statements, []
        yield
        self._statements = [*outside, enclose(tirx.stmt_seq(*self._statements))]


def is_inside(position: Expr, size: Extent) -> Expr:
    return logical_and(greater_equal(position, index(0)), less(position, index(size)))


def kernel(write: Callable[..., None], inputs: Sequence[te.Tensor], results: Sequence[Result]) -> list[te.Tensor]:
    """Define a kernel by `write(code, *inputs, *results)` on buffers. Scratch is a result, so callers allocate it."""

    def buffers(kinds: Sequence[Result]) -> list[tirx.Buffer]:
        return [tirx.decl_buffer(list(map(index, shape)), dtype, "data", layout=None) for shape, dtype in kinds]

    def body(read: Sequence[tirx.Buffer], written: Sequence[tirx.Buffer]) -> tirx.Stmt:
        write(code := Code(), *read, *written)
        return code.finished()

    read, written = buffers([(x.shape, dtype_of(x)) for x in inputs]), buffers(results)
    shapes = [tuple(each.shape) for each in written]
    tensors = te.extern(shapes, list(inputs), body, "serial", in_buffers=read, out_buffers=written)
    return tensors if isinstance(tensors, list) else [tensors]
