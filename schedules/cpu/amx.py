"""Intel's AMX, where one instruction multiplies 16 rows of up to 16 words by a vector of weights for each word.

An int8 or bfloat16 tile is defined and packed as for vectors, but with up to two such blocks down and across.
Its loops are then replaced, and its sums go through the stack to the usual epilogue.
"""

import itertools
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad

from ...sizes.symbolic import assuming, ceil_div, collect, index, largest_divisor, simplify, substitute
from ..math.scalars import dtype_of
from ..nn.conv import Conv
from ..tiling.dot_products import start_of_word
from ..tiling.microkernel import Tile

# As LLVM names them.
FEATURES = ("amx-int8", "amx-bf16")
# On the outermost loop of a tile's reduction. Its innermost are over words, rows and columns.
AMX_LOOPS = "tvm_bn.amx_loops"
# The most rows of a matrix register, and the words in each.
SIDE = 16
# With fewer products for each result of an instruction, or fewer rows, vectors are as fast.
MIN_WORDS, MIN_ROWS = 6, 4
# AMX cannot sum in blocks. Up to this length, a float32 running sum is still exact to the precision of bfloat16.
MAX_TERMS = 1 << 16
# TVM runs what this encloses on every thread, and shares only the parallel loop within it.
_ON_EACH_THREAD = "pragma_parallel_launch_point"

# A register, and the first row or column of the tile that it holds.
_Block = tuple[int, int]


def amx_tile(conv: Conv, words: int, usual: Tile) -> Tile | None:
    """Return an AMX tile for a layer that reads contiguous runs of this many 32-bit words, if one pays."""
    if conv.groups > 1 or largest_divisor(words, SIDE) < MIN_WORDS:
        return None
    # Tiles of equal height, which fit even one example of a dynamic batch.
    fewest = max(assuming(conv.rows, 1), 1)
    rows, columns = ceil_div(fewest, ceil_div(fewest, 2 * SIDE)), SIDE * min(2, ceil_div(conv.features, SIDE))
    tile = replace(usual, rows=rows, columns=columns, row_block=0, has_remainder=False, lone_row_tiles=0, uses_amx=True)
    # No row of a matrix can be skipped.
    may_overhang = bool(tile.down(conv.rows).holds(index(0)))
    return None if may_overhang or rows < MIN_ROWS else tile


@dataclass(frozen=True)
class _Registers:
    """The use of the eight tile registers: four hold sums, two activations, and two weights."""

    rows: int
    columns: int
    words: int

    @classmethod
    def of(cls, nest: tirx.For) -> "_Registers":
        words, rows, columns = (int(loop.extent) for loop in _loops(nest)[-3:])
        return cls(rows, columns, largest_divisor(words, SIDE))

    @property
    def down(self) -> list[_Block]:
        return list(enumerate(range(0, self.rows, SIDE), 4))

    @property
    def across(self) -> list[_Block]:
        return list(enumerate(range(0, self.columns, SIDE), 6))

    @property
    def sums(self) -> list[tuple[int, _Block, _Block]]:
        return [(n, *pair) for n, pair in enumerate(itertools.product(self.down, self.across))]

    def configured(self, body: tirx.Stmt) -> tirx.Stmt:
        """Wrap `body` in `ldtilecfg`, which each thread must run. Its table has 16-bit widths, then 8-bit heights."""
        shapes = {register: (min(SIDE, self.rows - at), SIDE) for register, (_, at), _ in self.sums}
        shapes |= {register: (min(SIDE, self.rows - at), self.words) for register, at in self.down}
        shapes |= {register: (self.words, SIDE) for register, _ in self.across}
        content = [1, *[0] * 63]
        for register, (height, words) in shapes.items():
            content[16 + 2 * register], content[48 + register] = 4 * words, height
        table = tirx.decl_buffer((len(content),), "uint8", "matrix_shapes", scope="local")
        stores = (tirx.BufferStore(table, tirx.const(each, "uint8"), [n]) for n, each in enumerate(content))
        configure = _instruction("ldtilecfg", tirx.address_of(table[0]))
        return tirx.stmt_seq(tirx.AllocBuffer(table), *stores, configure, body, _instruction("tilerelease"))


def use_amx(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Replace annotated microkernels by AMX instructions. The code must be flattened, and not yet vectorised."""
    if not (nests := _nests(func.body)):
        return func
    (registers,) = set(map(_Registers.of, nests))

    def is_shared(loop: tirx.For) -> bool:
        return loop.kind == tirx.ForKind.PARALLEL and bool(_nests(loop))

    def on_each_thread(loop: tirx.For) -> tirx.Stmt:
        return tirx.AttrStmt(0, _ON_EACH_THREAD, 1, registers.configured(loop)) if is_shared(loop) else loop

    def rewrite(loop: tirx.For) -> tirx.Stmt:
        return _with_amx(loop, registers) if AMX_LOOPS in loop.annotations else loop

    if any(map(is_shared, collect(func.body, tirx.For))):
        body = tvm_ffi.structural_map(func.body, (tirx.For, on_each_thread))
    else:
        body = registers.configured(func.body)
    return func.with_body(tvm_ffi.structural_map(body, (tirx.For, rewrite)))


def is_used_by(func: tirx.PrimFunc) -> bool:
    return bool(_nests(func.body))


def _nests(body: tirx.Stmt) -> list[tirx.For]:
    return [loop for loop in collect(body, tirx.For) if AMX_LOOPS in loop.annotations]


def _with_amx(nest: tirx.For, registers: _Registers) -> tirx.Stmt:
    *outer, word, row, column = _loops(nest)
    update = collect(column.body, tirx.BufferStore)[-1]
    sums, activations, weights = update.buffer[update.indices[0]], *list(update.value.args)[:2]
    first_word = (step := tirx.Var("step", word.loop_var.ty)) * registers.words

    def matrix(element: TensorLoad, lines: tirx.For, first_row: int, first_column: int) -> list[Expr]:
        """Return the address of a block, and the bytes between its lines."""
        corner = {word.loop_var: first_word, row.loop_var: index(first_row), column.loop_var: index(first_column)}
        below = corner | {lines.loop_var: corner[lines.loop_var] + 1}
        at, following = (substitute(element.indices[0], each) for each in (corner, below))
        return [tirx.address_of(element.source[at]), index(simplify(following - at)) * (element.ty.dtype.bits // 8)]

    body = [_instruction("tileloadd64", n, *matrix(start_of_word(activations), row, at, 0)) for n, at in registers.down]
    body += [_instruction("tileloadd64", n, *matrix(weights, word, 0, at)) for n, at in registers.across]
    multiply = "tdpbf16ps" if dtype_of(sums) == "float32" else "tdpbusd"
    body += [_instruction(multiply, n, left, right) for n, (left, _), (right, _) in registers.sums]
    *prefetches, _ = tirx.stmt_list(word.body)
    body += [substitute(each, {word.loop_var: first_word + n}) for each in prefetches for n in range(registers.words)]
    loop = tirx.For(step, index(0), word.extent // registers.words, tirx.ForKind.SERIAL, tirx.stmt_seq(*body))
    for each in reversed(outer):
        loop = tirx.For(each.loop_var, each.min, each.extent, tirx.ForKind.SERIAL, loop)
    clear = (_instruction("tilezero", n) for n, _, _ in registers.sums)
    store = (_instruction("tilestored64", n, *matrix(sums, row, y, x)) for n, (_, y), (_, x) in registers.sums)
    return tirx.stmt_seq(*clear, loop, *store)


def _loops(loop: tirx.For) -> list[tirx.For]:
    inner = tirx.stmt_list(loop.body)[-1]
    return [loop, *_loops(inner)] if isinstance(inner, tirx.For) else [loop]


def _instruction(name: str, *operands: int | Expr) -> tirx.Stmt:
    """Call an AMX intrinsic. An integer operand names a tile register."""
    arguments = (tirx.const(each, "int8") if isinstance(each, int) else each for each in operands)
    return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments))
