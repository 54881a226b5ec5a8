"""Convert the tensor lists of TF2, and the tensor arrays of TF1.

A list is one tensor, the stack of its elements, as soon as their shape is known. An array is the same, carried by
its `flow`, which TensorFlow threads through every access.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.ir import Expr

from ...base.errors import Error, format_shape
from ...ir.folding import constant
from ...ir.operators import OPAQUE
from ...schedules.tensor import row_update
from ...sizes.symbolic import (
    Extent,
    Shape,
    at_least,
    is_natural,
    is_static,
    is_zero,
    product,
    quotient,
    same,
    variables,
)
from ..emit.builder import Sizes, Tensor, cast, current, dtype, emit, emit_te, from_sizes, like, number, rank, shape
from ..emit.checks import expect_rank, fitted, require, require_equal, require_natural
from ..emit.data_dependent import size_from
from ..emit.registry import converter
from ..emit.tensors import concat, full, iota, reshape
from ..emit.values import Failure, RaggedList, StaticList, UnwrittenList, Value
from ..graph import schema
from .gathering import gather, within
from .slicing import Span, sliced


@dataclass(frozen=True)
class ArrayHandle:
    grows: bool


def _fixed(sizes: Sequence[Extent | None] | None) -> Shape | None:
    """Return a shape if it is fully given. TensorFlow writes -1 for a missing dimension, a scalar -1 for the rank."""
    if sizes is None or any(size is None or (is_static(size) and size < 0) for size in sizes):
        return None
    return tuple(sizes)


def _reserved(length: Extent, element_shape: Sequence[Extent | None] | None, dtype: str) -> Value:
    if is_static(length) and length < 0:
        raise Error(f"the length of a list must not be negative, but is {length}")
    unwritten = UnwrittenList(length, schema.check_dtype(dtype))
    return unwritten if _fixed(element_shape) is None else _stack(unwritten, element_shape)


def _length(items: Value) -> Extent:
    if isinstance(items, UnwrittenList | StaticList):
        return items.length
    return shape(_stack(items))[0]


def _stack(items: Value, element_shape: Sequence[Extent | None] | None = None) -> Tensor:
    """Return a list as one stacked tensor. Elements that were never written are zeros."""
    if isinstance(items, StaticList) and items.length:
        if not all(isinstance(each, Expr) and same(shape(each), shape(items.elements[0])) for each in items.elements):
            raise Error("the elements of the list must be tensors of one shape")
        return concat([reshape(each, (1, *shape(each))) for each in items.elements], 0)
    if isinstance(items, UnwrittenList | StaticList):
        if (sizes := _fixed(element_shape)) is None:
            raise Error("nothing was written to the list, so the shape of its elements is unknown")
        return full((items.length, *sizes), constant(0, schema.check_dtype(items.dtype)))
    if isinstance(items, RaggedList):
        raise Error("the elements of the list differ in length, so they can only be concatenated")
    if not isinstance(items, Expr) or not rank(items):
        raise Error("expected a list, or a tensor of at least 1 dimension")
    return items


def _holding(items: Value, element_shape: Shape, length: Extent = 0) -> Tensor:
    """Return the stack, ready for elements of this shape, and grown to at least `length` of them."""
    stack = _stack(items, element_shape)
    if not same(shape(stack)[1:], element_shape):
        both = " and ".join(map(format_shape, (shape(stack)[1:], element_shape)))
        raise Error(f"the elements of a list must have one shape, but have {both}")
    missing = length - shape(stack)[0]
    if is_zero(length) or (is_static(missing) and missing <= 0):
        return stack
    return concat([stack, full((at_least(missing, 0), *element_shape), like(stack, 0))], 0)


def _read(items: Value, position: Tensor, element_shape: Sequence[Extent | None] | None = None) -> Tensor:
    if isinstance(items, StaticList) and (fixed := number(position)) is not None and 0 <= fixed.item() < items.length:
        return items.elements[fixed.item()]
    return gather(_stack(items, element_shape), reshape(position, ()), 0)


def _written(items: Value, position: Tensor, element: Tensor, grows: bool) -> Value:
    position, invariants = reshape(position, ()), current().loop_invariants
    is_ragged = invariants is not None and not set(variables(*shape(element)[:1])) <= invariants
    if isinstance(items, UnwrittenList) and is_ragged:
        items = RaggedList((full((0, *shape(element)[1:]), like(element, 0)), like(position, 0)), items.length)
    if isinstance(items, RaggedList):
        earlier, count = items.elements
        require(emit(relax.op.equal(position, count)), "elements that differ in length must be written in order")
        return RaggedList((concat([earlier, element], 0), emit(count + like(count, 1))), items.length)
    stack = _holding(items, shape(element), size_from(position) + 1 if grows else 0)
    if dtype(stack) != dtype(element):
        raise Error(f"the list holds {dtype(stack)}, but the element is {dtype(element)}")
    position, attributes = within(position, shape(stack)[:1]), OPAQUE | {row_update.WRITES_ROWS: True}
    return emit_te(row_update.with_row, stack, position, element, name="with_row", primfunc_attrs=attributes)


def _gathered(items: Value, positions: Tensor, element_shape: Sequence[Extent | None] | None) -> Tensor:
    stack, fixed = _stack(items, element_shape), number(positions)
    is_whole = fixed is not None and same([fixed.size], shape(stack)[:1]) and (fixed == np.arange(fixed.size)).all()
    return stack if is_whole else gather(stack, positions, 0)


def _scattered(items: Value, positions: Tensor, elements: Tensor, grows: bool) -> Tensor:
    count, fixed = _length(elements), number(positions)
    positions = fitted(positions, [count], "indices")
    is_all = same([_length(items)], [count]) or (grows and is_zero(_length(items)))
    if fixed is None or not is_static(_length(items)):
        if not is_all:
            raise Error("its indices must be known at compile time, unless they cover the whole list")
        in_order = emit(relax.op.equal(cast(positions, "int64"), iota(count, "int64")))
        require(in_order, "indices that are not known at compile time must be 0, 1, 2 and so on")
        return elements
    if is_all and (fixed == np.arange(fixed.size)).all():
        return elements
    stack = _holding(items, shape(elements)[1:], int(fixed.max(initial=-1)) + 1 if grows else 0)
    within(positions, shape(stack)[:1])
    sources = np.arange(shape(stack)[0])
    sources[fixed] = sources.size + np.arange(fixed.size)
    return gather(concat([stack, elements], 0), constant(sources), 0)


def _concatenated(items: Value, element_shape: Sequence[Extent | None] | None = None) -> list[Value]:
    """Return the elements joined along their first axis, and the size of each along it."""
    if isinstance(items, RaggedList):
        joined, written = items.elements
        require(emit(relax.op.greater_equal(written, from_sizes([items.length], "int32"))), "an element is unwritten")
        return [joined, Failure("the lengths of a list's elements are not kept where they differ")]
    if isinstance(items, StaticList) and items.length and all(isinstance(x, Expr) and rank(x) for x in items.elements):
        return [concat(items.elements, 0), from_sizes([shape(x)[0] for x in items.elements], "int64")]
    if rank(stack := _stack(items, element_shape)) < 2:
        raise Error("scalars cannot be concatenated")
    count, each, *rest = shape(stack)
    return [reshape(stack, (product((count, each)), *rest)), full([count], reshape(from_sizes([each], "int64"), ()))]


def _split(x: Tensor, lengths: Tensor) -> Value:
    """Split a tensor into a list, as the inverse of `_concatenated`."""
    expect_rank(lengths, 1, "lengths")
    (count,), (total, *rest) = shape(lengths), shape(_stack(x))
    if (fixed := number(lengths)) is not None and len(set(fixed)) > 1 and fixed.min() >= 0:
        require_equal([int(fixed.sum())], [total], f"the lengths must add up to {total}")
        spans = map(Span, (fixed.cumsum() - fixed).tolist(), fixed.tolist())
        return StaticList(tuple(sliced(x, {0: span}) for span in spans), dtype(x), None)
    each = quotient(total, count)
    message = f"the lengths must add up to {total}, and be equal unless they are known at compile time"
    require(emit(relax.op.equal(lengths, from_sizes([each], "int64"))), message)
    require(emit(relax.op.equal(relax.op.sum(lengths), from_sizes([total], "int64"))), message)
    return reshape(x, (count, each, *rest))


@converter("TensorListReserve")
def list_reserve(element_shape: Sizes, length: Sizes, *, element_dtype: str) -> Value:
    return _reserved(length[0], element_shape, element_dtype)


@converter("TensorListFromTensor")
def list_from_tensor(x: Tensor) -> Tensor:
    return _stack(x)


@converter("TensorListStack", ignoring=["element_dtype"])
def list_stack(items: Any, element_shape: Sizes, *, num_elements: int) -> Tensor:
    if num_elements != -1 and not same([_length(items)], [num_elements]):
        raise Error(f"expected a list of {num_elements} elements, but it has {_length(items)}")
    return _stack(items, element_shape)


@converter("TensorListGetItem")
def list_get(items: Any, position: Tensor, element_shape: Sizes) -> Tensor:
    return _read(items, position, element_shape)


@converter("TensorListSetItem")
def list_set(items: Any, position: Tensor, element: Tensor, *, resize_if_index_out_of_bounds: bool = False) -> Tensor:
    return _written(items, position, element, resize_if_index_out_of_bounds)


@converter("TensorListLength")
def list_length(items: Any) -> Tensor:
    return reshape(from_sizes([_length(items)], "int32"), ())


@converter("TensorListElementShape")
def list_element_shape(items: Any, *, shape_type: str) -> Tensor:
    return from_sizes(shape(_stack(items))[1:], shape_type)


@converter("TensorListGather")
def list_gather(items: Any, positions: Tensor, element_shape: Sizes) -> Tensor:
    return _gathered(items, positions, element_shape)


@converter("TensorListScatterIntoExistingList")
def list_scatter(items: Any, elements: Tensor, positions: Tensor) -> Tensor:
    return _scattered(items, positions, elements, grows=True)


@converter("TensorListScatterV2")
def list_from_rows(elements: Tensor, positions: Tensor, element_shape: Any, length: Sizes) -> Tensor:
    count = length[0] if is_natural(length[0]) else 0
    return _scattered(UnwrittenList(count, dtype(elements)), positions, elements, grows=True)


@converter("TensorListConcatV2")
def list_concat(items: Any, element_shape: Sizes) -> list[Tensor]:
    return _concatenated(items, element_shape)


@converter("TensorListSplit")
def list_split(x: Tensor, element_shape: Any, lengths: Tensor) -> Value:
    return _split(x, lengths)


@converter("TensorListResize")
def list_resize(items: Any, length: Sizes) -> Tensor:
    stack = _stack(items)
    return sliced(_holding(stack, shape(stack)[1:], length[0]), {0: Span(0, length[0])})


@converter("EmptyTensorList")
def empty_list(element_shape: Any, capacity: Any, *, element_dtype: str) -> StaticList:
    limit = number(capacity)
    return StaticList((), element_dtype, None if limit is None or limit.item() < 0 else limit.item())


@converter("TensorListPushBack")
def list_push(items: Any, element: Any) -> Value:
    if not isinstance(items, StaticList):
        return _written(items, list_length(items), element, grows=True)
    if items.length == items.capacity:
        raise Error(f"the list is full, at {items.capacity} elements")
    return StaticList((*items.elements, element), items.dtype, items.capacity)


@converter("TensorListPopBack")
def list_pop(items: Any, element_shape: Any) -> list[Value]:
    if not is_static(length := _length(items)) or not length:
        raise Error(f"the list must have a fixed length above 0, but has {length}")
    if isinstance(items, StaticList):
        return [StaticList(items.elements[:-1], items.dtype, items.capacity), items.elements[-1]]
    return [sliced(_stack(items), {0: Span(0, length - 1)}), _read(items, constant(length - 1))]


# These attributes only let TensorFlow free memory early, or reject more programs.
@converter("TensorArrayV3", ignoring=["clear_after_read", "identical_element_shapes", "tensor_array_name"])
def array(length: Sizes, *, dtype: str, element_shape: Sequence[int | None] | None, dynamic_size: bool) -> list[Value]:
    return [ArrayHandle(dynamic_size), _reserved(length[0], element_shape, dtype)]


@converter("TensorArrayReadV3")
def array_read(handle: Any, position: Tensor, flow: Any) -> Tensor:
    return _read(flow, position)


@converter("TensorArrayWriteV3")
def array_write(handle: Any, position: Tensor, element: Tensor, flow: Any) -> Tensor:
    return _written(flow, position, element, _grows(handle))


@converter("TensorArraySizeV3")
def array_size(handle: Any, flow: Any) -> Tensor:
    return list_length(flow)


@converter("TensorArrayGatherV3")
def array_gather(handle: Any, positions: Tensor, flow: Any, *, element_shape: Sequence[int | None] | None) -> Tensor:
    return _gathered(flow, positions, element_shape)


@converter("TensorArrayScatterV3")
def array_scatter(handle: Any, positions: Tensor, elements: Tensor, flow: Any) -> Tensor:
    return _scattered(flow, positions, elements, _grows(handle))


@converter("TensorArrayConcatV3", ignoring=["element_shape_except0"])
def array_concat(handle: Any, flow: Any) -> list[Tensor]:
    return _concatenated(flow)


@converter("TensorArraySplitV3")
def array_split(handle: Any, x: Tensor, lengths: Tensor, flow: Any) -> Value:
    items = _split(x, lengths)
    size, count = _length(flow), _length(items)
    margins = [count - size] if _grows(handle) else [count - size, size - count]
    require_natural(margins, f"an array of {size} elements cannot take {count}")
    return items


@converter("TensorArrayCloseV3")
def array_close(handle: Any) -> list[Value]:
    return []


def _grows(handle: Value) -> bool:
    if not isinstance(handle, ArrayHandle):
        raise Error("its handle does not come from a TensorArrayV3")
    return handle.grows
