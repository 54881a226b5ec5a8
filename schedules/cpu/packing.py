"""Narrow vectors to bytes four at a time. x86's packs saturate for free, and take half the instructions that way."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, Op, Var

from .. import codes
from ..scalars import dtype_of, lanes_of
from ..sealing import sealed
from .machine import Machine

# By the lanes of a register: what rounds floats to int32, and how the names of the packs begin and end.
_INSTRUCTIONS = {
    4: ("llvm.x86.sse2.cvtps2dq", "llvm.x86.sse2.{}.128"),
    8: ("llvm.x86.avx.cvt.ps2dq.256", "llvm.x86.avx2.{}"),
    16: ("llvm.x86.avx512.mask.cvtps2dq.512", "llvm.x86.avx512.{}.512"),
}
# AVX-512's conversion also takes a mask, and a way to round.
_ALL_LANES, _CURRENT_ROUNDING = -1, 4

sealed(lambda x, example: codes.saturate(x, example), "saturate_in_packs")
_PLAIN, _IN_PACKS = (Op.get(f"tvm_bn.sealed.{name}") for name in ("saturate", "saturate_in_packs"))


def mark_packs(func: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    """Choose the stores for `pack_stores`, which does not know the machine."""

    def mark(store: tirx.BufferStore) -> tirx.Stmt:
        if not _calls(store, _PLAIN) or store.value.ty.dtype.bits != 8:
            return store
        return tirx.BufferStore(store.buffer, Call(_IN_PACKS, store.value.args, ret_ty=store.value.ty), store.indices)

    has_packs = machine.is_x86 and any(dot.lanes == machine.lanes for dot in machine.dots)
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.BufferStore, mark))) if has_packs else func


def pack_stores(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Expects vectorised and unrolled code. No kernel reads the codes that it is storing, so stores can wait."""

    def lanes(statement: tirx.Stmt) -> int:
        return lanes_of(statement.value) if _calls(statement, _IN_PACKS) else 0

    def merged(statements: Sequence[tirx.Stmt]) -> Iterator[tirx.Stmt]:
        for count, run in groupby(statements, lanes):
            stores = list(run)
            for start in range(0, len(stores), 4):
                group = stores[start : start + 4]
                yield from _packed(group, count) if count in _INSTRUCTIONS else group

    rule = (tirx.SeqStmt, lambda sequence: tirx.stmt_seq(*merged(tirx.stmt_list(sequence))))
    return func.with_body(tvm_ffi.structural_map(func.body, rule))


def _calls(statement: tirx.Stmt, op: Op) -> bool:
    return isinstance(statement, tirx.BufferStore) and isinstance(statement.value, Call) and statement.value.op == op


def _packed(stores: Sequence[tirx.BufferStore], lanes: int) -> list[tirx.Stmt]:
    if len({dtype_of(store.value) for store in stores}) > 1:
        return list(stores)
    dtype, (convert, pack) = dtype_of(stores[0].value), _INSTRUCTIONS[lanes]
    words = f"int32x{lanes}"

    def rounded(x: Expr) -> Expr:
        unused = tirx.Broadcast(tirx.const(0, "int32"), lanes)
        masking = [unused, tirx.const(_ALL_LANES, "int16"), tirx.const(_CURRENT_ROUNDING, "int32")] * (lanes == 16)
        return tirx.call_llvm_pure_intrin(words, convert, x, *masking)

    names = [Var(f"rounded{n}", words) for n in range(len(stores))]
    bindings = [tirx.Bind(name, rounded(store.value.args[0])) for name, store in zip(names, stores, strict=True)]
    four = (names * 4)[:4]
    halves = [
        tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", pack.format("packssdw"), *four[n : n + 2]) for n in (0, 2)
    ]
    narrow = pack.format("packuswb" if dtype == "uint8" else "packsswb")
    mixed = tirx.reinterpret(words, tirx.call_llvm_pure_intrin(f"{dtype}x{4 * lanes}", narrow, *halves))
    # Packs work within each 128 bits, which so hold four bytes of each vector.
    ordered = tirx.Shuffle([mixed], [4 * part + n for n in range(4) for part in range(lanes // 4)])
    # Without a fence, LLVM would shuffle once more for each piece.
    floats = f"float32x{lanes}"
    ordered = tirx.call_llvm_pure_intrin(floats, "llvm.arithmetic.fence", tirx.reinterpret(floats, ordered))
    whole = Var("packed", f"{dtype}x{4 * lanes}")
    pieces = [
        tirx.BufferStore(store.buffer, tirx.Shuffle([whole], list(range(n * lanes, (n + 1) * lanes))), store.indices)
        for n, store in enumerate(stores)
    ]
    return [*bindings, tirx.Bind(whole, tirx.reinterpret(whole.ty, ordered)), *pieces]
