"""Implement Relay's frontends for Keras and LiteRT, whose inputs have the names and the layout that Relay gave them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.ir import Expr

from .. import compiler
from ..base.errors import Error, listing
from ..base.files import temporary_folder
from ..ir.operators import INITIAL_STATE, dtype_of, shape_of, tensor_type

_LAYOUTS = ("NCHW", "NHWC", "NWC", "NDHWC")
_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def from_keras(
    model: Any, shape: compiler.Shapes | None = None, layout: str = "NCHW"
) -> tuple[tvm.IRModule, dict[str, Any]]:
    """Import a Keras model. With the layout "NCHW", its inputs and outputs of four axes have their channels first."""
    from ..frontend import importers

    if layout not in _LAYOUTS:
        raise Error(f"layout must be one of {listing(_LAYOUTS)}, but is {layout!r}")
    own = importers.keras_models.input_names(model) if importers.keras_models.accepts(model) else []
    # Each release of Keras numbers its inputs in another way, so a script's names for all of them count by position.
    given = dict(shape or {})
    names = dict(zip(own, given, strict=True)) if len(own) == len(given) and given.keys().isdisjoint(own) else {}
    inverse, is_first = {new: old for old, new in names.items()}, layout == "NCHW"
    shapes = {
        inverse.get(name, name): _permuted(sizes, _TO_LAST) if is_first else sizes for name, sizes in given.items()
    }
    return _presented(compiler.from_tensorflow(model, shape=shapes)[0], names, is_first), {}


def from_tflite(
    model: Any,
    shape_dict: compiler.Shapes | None = None,
    dtype_dict: Mapping[str, str] | None = None,
    op_converter: Any = None,
) -> tuple[tvm.IRModule, dict[str, Any]]:
    """Import the result of `tflite.Model.GetRootAsModel`. Its inputs have the names of their tensors."""
    from ..frontend import importers

    if op_converter is not None:
        raise Error("op_converter emits Relay, which this TVM lacks")
    if not hasattr(model, "_tab"):
        raise Error(f"from_tflite takes the result of tflite.Model.GetRootAsModel, but got {type(model).__name__}")
    with temporary_folder() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(model._tab.Bytes)
        source = importers.load(path)
    tensors = {ref: name for name, ref in source.aliases.items()}
    # As in Relay, the shapes of other names are ignored.
    shapes = {
        name: sizes for name, sizes in (shape_dict or {}).items() if name in source.aliases or name in source.inputs
    }
    names = {name: tensors.get(ref, name) for name, ref in source.inputs.items() if name not in shapes}
    mod = _presented(compiler.from_tensorflow(source, shape=shapes)[0], names, is_first=False)
    for each in mod["main"].params:
        if (dtype := (dtype_dict or {}).get(each.name, dtype_of(each))) != dtype_of(each):
            raise Error(f"input {each.name!r} has dtype {dtype_of(each)}, but dtype_dict gives {dtype}")
    return mod, {}


def _permuted(sizes: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    return [sizes[axis] for axis in axes] if len(sizes) == len(axes) else list(sizes)


def _presented(mod: tvm.IRModule, names: Mapping[str, str], is_first: bool) -> tvm.IRModule:
    """Rename the inputs, and if `is_first` move the channels of images. State is left as it is."""
    main, builder = mod["main"], relax.BlockBuilder(mod)
    state = len(main.attrs.get(INITIAL_STATE) or ())
    given = list(main.params)[: len(main.params) - state]

    def moved(x: Expr, axes: Sequence[int]) -> Expr:
        return relax.op.permute_dims(x, list(axes)) if is_first and x.ty.ndim == len(axes) else x

    shapes = [_permuted(shape_of(x), _TO_FIRST) if is_first else shape_of(x) for x in given]
    outer = [
        relax.Var(names.get(x.name, x.name), tensor_type(sizes, dtype_of(x)))
        for x, sizes in zip(given, shapes, strict=True)
    ]
    entry = relax.BindingBlock(
        [relax.VarBinding(x, builder.normalize(moved(new, _TO_LAST))) for x, new in zip(given, outer, strict=True)]
    )
    result = main.body.body
    if isinstance(result.ty, relax.TupleType):
        fields = [builder.normalize(relax.TupleGetItem(result, n)) for n in range(len(result.ty.fields))]
        result = relax.Tuple([moved(y, _TO_FIRST) if n < len(fields) - state else y for n, y in enumerate(fields)])
    else:
        result = moved(result, _TO_FIRST)
    body = builder.normalize(relax.SeqExpr([entry, *main.body.blocks], result))
    mod["main"] = relax.Function(
        [*outer, *list(main.params)[len(given) :]], body, is_pure=main.is_pure, attrs=main.attrs
    )
    return mod
