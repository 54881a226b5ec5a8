"""Non-temporal stores and prefetches, which TVM's primitives cannot express. A loop annotation requests them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Op, TensorLoad, Var

from ...sizes.symbolic import collect

# Value: buffer names, then bytes. Vector stores to them bypass the cache, if aligned to that much.
NONTEMPORAL = "tvm_bn.nontemporal"
# Value: buffer names, then bytes. Vector loads from them prefetch that far ahead.
PREFETCH = "tvm_bn.prefetch"
# The loop runs from its last iteration to its first.
BACKWARDS = "tvm_bn.backwards"

_STORE = """
define internal void @{name}(ptr %address, <{words} x i32> %value) alwaysinline {{
  %number = ptrtoint ptr %address to i64
  %misalignment = urem i64 %number, {alignment}
  switch i64 %misalignment, label %plain [i64 0, label %streamed]
streamed:
  store <{words} x i32> %value, ptr %address, align {alignment}, !nontemporal !0
  ret void
plain: ; Volatile, or LLVM would merge the two stores into one of this kind.
  store volatile <{words} x i32> %value, ptr %address, align 1
  ret void
}}"""
_FENCE = """
define internal void @tvm_bn_fence() alwaysinline {
  fence seq_cst
  ret void
}
!0 = !{i32 1}"""


def apply_hints(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Apply the annotations to vectorised, flattened code."""
    helpers: dict[str, str] = {}

    def rewrite(loop: tirx.For) -> tirx.For:
        hints, body = loop.annotations, loop.body
        if not hints:
            return loop
        if PREFETCH in hints:
            body = _map_stores(body, lambda store: _prefetched(store, hints[PREFETCH]))
        if NONTEMPORAL in hints:
            body = _map_stores(body, lambda store: _nontemporal(store, hints[NONTEMPORAL], helpers))
        if NONTEMPORAL in hints and helpers:
            # Non-temporal stores are weakly ordered: publish them before another thread is told to read.
            body = tirx.stmt_seq(body, tirx.Evaluate(tirx.call_extern("void", "tvm_bn_fence")))
        if BACKWARDS in hints:
            mirrored = loop.extent - 1 - loop.loop_var
            body = tvm_ffi.structural_map(body, (Var, lambda v: mirrored if v.same_as(loop.loop_var) else v))
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    body = tvm_ffi.structural_map(func.body, (tirx.For, rewrite))
    if helpers:
        source = tvm.ir.StringImm("".join(helpers.values()) + _FENCE)
        body = tirx.AttrStmt(0, "pragma_import_llvm", source, body)
    return func.with_body(body)


def _map_stores(body: tirx.Stmt, rewrite: Callable[[tirx.BufferStore], tirx.Stmt]) -> tirx.Stmt:
    return tvm_ffi.structural_map(body, (tirx.BufferStore, rewrite))


def _read(hint: Sequence[Any]) -> tuple[list[str], int]:
    *names, amount = hint
    return [getattr(name, "value", name) for name in names], int(amount)


def _is_contiguous(index: Expr) -> bool:
    return isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and index.stride.value == 1


def _prefetched(store: tirx.BufferStore, hint: Sequence[Any]) -> tirx.Stmt:
    names, distance = _read(hint)
    streams = {load.source: load.indices[0] for load in collect(store.value, TensorLoad) if load.source.name in names}
    hints = [
        prefetch(buffer[index.base + distance // tvm.DataType(buffer.dtype).itemsize])
        for buffer, index in streams.items()
        if _is_contiguous(index)
    ]
    return tirx.stmt_seq(*hints, store)


def without_prefetches(root: tirx.Stmt, buffers: Collection[tirx.Buffer]) -> tirx.Stmt:
    def dropped(statement: tirx.Evaluate) -> tirx.Stmt:
        is_prefetch = getattr(statement.value, "op", None) == Op.get("tirx.prefetch")
        return tirx.Evaluate(0) if is_prefetch and set(buffers) & set(collect(statement, Var)) else statement

    return tvm_ffi.structural_map(root, (tirx.Evaluate, dropped))


def prefetch(element: TensorLoad) -> tirx.Stmt:
    """Prefetch an element, which may lie out of bounds."""
    return prefetch_at(tirx.address_of(element))


def prefetch_at(address: Expr) -> tirx.Stmt:
    read, into_second_level, data = 0, 2, 1
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, read, into_second_level, data))


def _nontemporal(store: tirx.BufferStore, hint: Sequence[Any], helpers: dict[str, str]) -> tirx.Stmt:
    names, alignment = _read(hint)
    index = store.indices[0]
    if store.buffer.name not in names or not _is_contiguous(index):
        return store
    size = int(index.lanes) * tvm.DataType(store.buffer.dtype).itemsize
    if size % 16:
        return store
    words, alignment = size // 4, min(alignment, size & -size)
    name = f"tvm_bn_stream_{size}_{alignment}"
    helpers[name] = _STORE.format(name=name, words=words, alignment=alignment)
    value = tirx.reinterpret(f"int32x{words}", store.value)
    return tirx.Evaluate(tirx.call_extern("void", name, tirx.address_of(store.buffer[index.base]), value))
