"""Handle data-dependent shapes: dimensions read from tensors, and kernels that fill a buffer and return a length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir import operators, size_operators
from ...ir.folding import constant
from ...ir.operators import OPAQUE
from ...schedules.math.opaque import Formula
from ...schedules.serial import scattering
from ...schedules.serial.streams import Writer, with_streams
from ...schedules.tensor import indexing
from ...sizes.symbolic import Extent, Shape, index, is_static, plain, product, same, simplify, variables
from .builder import Tensor, cast, current, dtype, emit, emit_te, known, like, number, rank, shape
from .checks import compare, require
from .tensors import concat, reshape


def size_from(value: Tensor) -> Extent:
    """Return the dimension that an integer scalar holds. A data-dependent one counts as 0 if it is negative."""
    if (values := known(value := emit(value))) is not None:
        return simplify(values.item())
    if value not in (builder := current()).settled:
        found = size_operators.size_from(cast(reshape(value, ()), "int64"), builder.node)
        builder.settled[value] = builder.new_dim()
        builder.blocks.match_cast(found, relax.ShapeType([builder.settled[value]]))
    return builder.settled[value]


def entries(vector: Tensor) -> list[Extent | Tensor]:
    """Return the elements of an integer tensor: as dimensions where they are known, and otherwise as scalars."""
    if (values := known(vector)) is not None:
        return list(plain(values.flat))
    bound = current().blocks.lookup_binding(vector)
    if operators.op_name(bound) == "relax.concat" and not int(bound.attrs.axis or 0):
        return [entry for part in bound.args[0].fields for entry in entries(part)]
    if operators.op_name(bound) == "relax.reshape":
        return entries(bound.args[0])
    if not is_static(count := product(shape(vector))):
        raise Error(f"it needs a fixed number of sizes, but got {count}")
    flat = reshape(vector, [count])
    return [vector] if count == 1 else [emit(relax.op.take(flat, constant(n, "int64"), 0)) for n in range(count)]


def is_tensor(entry: Extent | Tensor) -> bool:
    return isinstance(getattr(entry, "ty", None), relax.TensorType)


def sizes_from(vector: Tensor, what: str) -> Shape:
    for entry in filter(is_tensor, found := entries(vector)):
        require(emit(relax.op.greater_equal(entry, like(entry, 0))), f"{what} must not be negative")
    return tuple(size_from(entry) if is_tensor(entry) else entry for entry in found)


def is_visible(*extents: Extent) -> bool:
    """Return whether all the dynamic dimensions in `extents` are in scope, and none is of a block that has ended."""
    return set(variables(*extents)) <= set(current().dynamic_dims)


def with_new_dims(x: Tensor, sizes: Sequence[Extent | None]) -> Tensor:
    """Give a shape to a tensor that has lost its own, with a fresh data-dependent dimension for each `None`."""
    named = [current().new_dim() if size is None else size for size in sizes]
    return current().blocks.match_cast(size_operators.unshaped(x), operators.tensor_type(named, dtype(x)))


def emit_loops(definition: Callable[..., Any], *arguments: Any, name: str, attributes: Any = OPAQUE) -> list[Tensor]:
    """Emit a kernel of `schedules.serial`, and return its results."""
    results = emit(current().blocks.call_te(definition, *arguments, primfunc_name_hint=name, primfunc_attrs=attributes))
    if not isinstance(results.ty, relax.TupleType):
        return [results]
    return [emit(relax.TupleGetItem(results, n)) for n in range(len(results.ty.fields))]


def emit_streams(
    write: Writer,
    inputs: Sequence[Tensor],
    *results: tuple[Extent | None, str],
    streams: Sequence[int] = (),
    room: Extent | None = None,
    attributes: Any = OPAQUE,
) -> list[Tensor]:
    """Emit a kernel from vectors to vectors of these lengths and dtypes. Those without a length are streams.

    The kernel runs once to count them, unless `room` bounds their lengths. The results at the positions `streams` are
    streams too, and have one length.
    """
    unknown = [n for n, (length, _) in enumerate(results) if length is None]
    lengths, growing = (
        [(0 if room is None else room) if n is None else n for n, _ in results],
        sorted({*unknown, *streams}),
    )
    define = partial(with_streams, write=write, dtypes=[each for _, each in results], streams=growing)
    operands, name = list(map(flat, inputs)), getattr(write, "func", write).__name__

    def launch(writes: bool) -> list[Tensor]:
        sizes = list(map(index, lengths))
        return emit_loops(partial(define, writes=writes), operands, sizes, name=name, attributes=attributes)

    first = launch(writes=not unknown or room is not None)
    for n in unknown:
        lengths[n] = size_from(first[len(results) + growing.index(streams[0] if n in streams else n)])
    if unknown and room is None:
        return launch(writes=True)[: len(results)]
    return list(map(first_rows, first, lengths))


def require_none(mask: Tensor, message: str) -> None:
    """Check that no element of a vector is true. The index of the first that is follows the message."""
    (first,) = emit_streams(scattering.first_true, [mask], (1, "int64"))
    compare(size_from(first), shape(mask)[0], message, equal=False, shown=1)


def flat(x: Tensor) -> Tensor:
    return reshape(x := emit(x), [product(shape(x))])


def first_rows(x: Tensor, count: Extent) -> Tensor:
    """Return the first `count` rows of `x`, which must have that many."""
    if same(shape(x)[:1], [count]):
        return x
    definition = partial(indexing.strided, starts=[0] * rank(x), steps=[1] * rank(x))
    sizes = list(map(index, (count, *shape(x)[1:])))
    return emit_te(lambda x, counts: definition(x, counts=counts), x, sizes, name="first_rows")


def true_positions(mask: Tensor) -> Tensor:
    """Return the flat indices of the true elements, as int64."""
    mask = flat(mask)
    if (values := number(mask)) is not None:
        return constant(np.flatnonzero(values), "int64")
    positions, count = emit_loops(scattering.true_positions, mask, name="true_positions")
    return first_rows(positions, size_from(count))


def rows_for(indices: Tensor) -> Extent:
    """Return one more than the largest index, or 0 if there is none."""
    indices = flat(cast(indices, "int64"))
    if (values := number(indices)) is not None:
        return int(values.max(initial=-1)) + 1
    return size_from(emit(relax.op.max(concat([indices, constant([-1], "int64")], 0)) + like(indices, 1)))


def scattered(rows: Tensor, indices: Tensor, count: Extent, start: Tensor, combine: Formula | None = None) -> Tensor:
    """Scatter `rows` into `count` rows of `start`, combining or replacing. Indices out of range are skipped."""
    length, *rest = shape(rows)
    definition = partial(scattering.scatter, combine=combine or (lambda old, new: new))
    operands = reshape(rows, (length, product(rest))), cast(indices, "int64"), start
    return reshape(emit_loops(definition, *operands, index(count), name="scatter")[0], (count, *rest))
