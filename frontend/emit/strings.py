"""Emit strings as pairs of plain tensors, spans and a pool of bytes. Nothing after the frontend knows of them."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax
from tvm.ir import Expr

from ...base.errors import Error
from ...base.strings import LENGTH_BITS, MAX_BYTES, packed, unpacked
from ...ir.folding import constant
from ...ir.operators import ON_STRINGS, OPAQUE
from ...schedules.serial.streams import Writer
from ...schedules.text import spans as text_spans
from ...sizes.symbolic import Extent, is_zero, product
from .builder import Tensor, current, emit, like, number, rank, shape
from .checks import require_natural
from .data_dependent import emit_streams, flat, size_from
from .tensors import concat, reshape, scalar
from .values import Strings


def pool_of(content: bytes) -> Tensor:
    return constant(np.frombuffer(content, np.uint8))


def from_array(array: np.ndarray) -> Strings:
    spans, pool = packed(array.ravel().tolist())
    return Strings(constant(spans.reshape(array.shape)), constant(pool))


def literals(x: Strings, what: str) -> list[bytes]:
    if (spans := number(x.spans)) is None or (pool := number(x.pool)) is None:
        raise Error(f"{what} must be known at compile time, but depends on the model's inputs")
    return list(unpacked(spans, pool.tobytes()).flat)


def literal(x: Strings, what: str) -> bytes:
    if rank(x.spans):
        raise Error(f"{what} must be a scalar")
    return literals(x, what)[0]


def count(x: Strings) -> Extent:
    return product(shape(x.spans))


def lengths(x: Strings) -> Tensor:
    return emit(relax.op.bitwise_and(x.spans, like(x.spans, (1 << LENGTH_BITS) - 1)))


def total_length(x: Strings, each: int = 0) -> Extent:
    """Return the number of bytes in all strings, with so many more for `each`."""
    return size_from(relax.op.sum(lengths(x) + like(x.spans, each)))


def emit_text(
    write: Writer, inputs: Sequence[Strings | Tensor], *results: tuple[Extent | None, str], room: Extent | None = None
) -> list[Tensor]:
    """Do as `emit_streams`, passing the spans and the pool of any strings among the inputs."""
    operands = [part for x in inputs for part in ((x.spans, x.pool) if isinstance(x, Strings) else (x,))]
    return emit_streams(write, operands, *results, room=room, attributes=OPAQUE | {ON_STRINGS: True})


def rewritten(
    edit: Callable[..., None], x: Strings, *tables: Tensor, scratch: int = 0, may_grow: bool = True
) -> Strings:
    """Replace each string by what `edit(text, out, *tables)` appends. Any int64 `scratch` follows the tables."""
    results = [*[(scratch, "int64")] * bool(scratch), (count(x), "int64"), (None, "uint8")]
    room = None if may_grow else total_length(x)
    *_, spans, pool = emit_text(text_spans.rewriting(edit), [x, *tables], *results, room=room)
    return Strings(reshape(spans, shape(x.spans)), pool)


def compacted(x: Strings) -> Strings:
    """Copy strings to a pool that holds nothing else."""
    return rewritten(text_spans.Text.copy_to, x)


def in_one_pool(operands: Sequence[Strings], *, keeps_first: bool = False) -> tuple[list[Tensor], Tensor]:
    """Return the operands' spans in a common pool, and that pool. The spans of the one of highest rank are kept,
    unless those of the first must be.
    """
    order = sorted(operands, key=lambda x: -rank(x.spans) if isinstance(x.spans, Expr) else -np.inf)
    starts, moved, size = dict[Tensor, Extent](), dict[Strings, Tensor](), 0
    for original in operands if keeps_first else order:
        x = original
        if starts and x.pool not in starts and current().loop_invariants is not None and number(x.pool) is None:
            # Otherwise what a loop carries would grow by a whole pool in each iteration.
            x = compacted(x)
        if x.pool not in starts:
            starts[x.pool], size = size, size + shape(x.pool)[0]
        shift = 0 if is_zero(shape(x.pool)[0]) else starts[x.pool] * (1 << LENGTH_BITS)
        moved[original] = x.spans if is_zero(shift) else emit(x.spans + scalar(shift))
    if sum(not is_zero(shape(pool)[0]) for pool in starts) > 1:
        require_natural([MAX_BYTES - size], "its strings have more than the limit of 2 GiB")
    return [moved[x] for x in operands], concat(list(map(flat, starts)), 0) if starts else pool_of(b"")
