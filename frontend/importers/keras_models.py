"""Trace a model of Keras 2 or 3 for inference."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...base.errors import Error, cause, format_shape
from ..graph import interface
from ..graph.index import Ref
from ..graph.interface import Input
from ..graph.quiet import tf
from ..graph.source import Live, Source
from . import keras_repairs, keras_trials, live

_TERMINAL_STYLE = re.compile(r"\x1b\[\d+m")


def accepts(given: Any) -> bool:
    """Recognise a Keras model by its base classes, so that no Keras need be imported."""
    return any(
        base.__name__ == "Model" and base.__module__.partition(".")[0] in ("keras", "tf_keras")
        for base in type(given).__mro__
    )


def read(model: Any) -> Any:
    return model


def input_names(model: Any) -> list[str]:
    declared = tf.nest.flatten(structure := _input_structure(model))
    return list(_named(declared, structure, [str(each.name or "").partition(":")[0] for each in declared], "input"))


def traced(model: Any, shape: Any, *, any_batch: bool) -> Source:
    """Trace with the shapes that `shape` gives to inputs. Inputs and outputs keep the model's own names and order."""
    structure = _input_structure(model)
    declared = tf.nest.flatten(structure)
    inputs = {name: Ref(f"input_{n}") for n, name in enumerate(input_names(model))}
    shapes = [tf.TensorShape(each.shape) for each in declared]
    refs = list(inputs.values())
    # `resolve` takes the other names, and refuses what is malformed.
    for name, sizes in shape.items() if isinstance(shape, Mapping) else ():
        if isinstance(name, str) and (ref := inputs.get(name.removesuffix(":0")) or Ref.parse(name)) in refs:
            # A subclassed model declares no shapes. It only remembers those of its first call.
            known = shapes[refs.index(ref)] if getattr(model, "inputs", None) else None
            given = interface.agreed(name, interface.checked_sizes(name, sizes), tuple(known) if known else None)
            shapes[refs.index(ref)] = tf.TensorShape(given)

    batched = [
        tf.TensorShape([None, *given[1:]]) if given.rank and list(each.shape or ())[:1] == [None] else given
        for given, each in zip(shapes, declared, strict=True)
    ]
    if must_guard := any_batch and batched != shapes:
        with suppress(Error):
            return _trace(model, structure, inputs, batched)
    return _trace(model, structure, inputs, shapes, must_guard)


def _trace(model: Any, structure: Any, inputs: dict[str, Ref], shapes: Sequence[Any], guard: bool = False) -> Source:
    """Trace the model at `shapes`. With `guard`, the graph refuses other shapes."""
    described = zip(shapes, tf.nest.flatten(structure), inputs.values(), strict=True)
    specs = [tf.TensorSpec(shape, each.dtype, ref.node) for shape, each, ref in described]

    def predict(*tensors: Any) -> Any:
        arguments = list(map(tf.ensure_shape, tensors, shapes)) if guard else tensors
        return model(tf.nest.pack_sequence_as(structure, arguments), training=False)

    ports = [
        Input(name, ref, tuple(spec.shape) if spec.shape else None, spec.dtype.name)
        for (name, ref), spec in zip(inputs.items(), specs, strict=True)
    ]
    flags = " ".join(each.flag for each in ports if None in (each.shape or ()))
    try:
        with keras_repairs.repaired(model):
            origin = Live(tf.function(predict).get_concrete_function(*specs), predict)
    except Exception as error:
        # The model's own code runs here, and may raise anything. AutoGraph puts a traceback before the message.
        reason = cause(Error(error.ag_error_metadata.cause_message) if hasattr(error, "ag_error_metadata") else error)
        reason = _TERMINAL_STYLE.sub("", reason)
        advice = f"; if it needs fixed sizes, add {flags}" * bool(flags)
        raise Error(f"TensorFlow cannot trace it, which needs Keras's TensorFlow backend: {reason}{advice}") from error
    if found := keras_trials.counterexample(model, origin, specs):
        raise Error(
            f"its trace with dynamic shapes gives other results than the model for inputs of shape "
            f"{', '.join(map(format_shape, found))}, as when a layer reads a size that is None; add {flags}"
        )
    source = live.read(function := origin.function)
    results = [Ref.parse(tensor.name) for tensor in function.outputs]
    source.origin, source.inputs = origin, inputs
    source.outputs = _named(results, function.structured_outputs, _output_names(model), "output")
    return source


def _input_structure(model: Any) -> Any:
    """Return the structure of the model's argument, with a shape, a dtype and a name for each tensor."""
    if inputs := getattr(model, "inputs", None):
        # A Sequential keeps its structure in the functional model that it wraps.
        functional = getattr(model, "_functional", model)
        known = (getattr(functional, name, None) for name in ("_inputs_struct", "_nested_inputs"))
        return next((each for each in known if each is not None), inputs[0] if len(inputs) == 1 else list(inputs))
    if hasattr(model, "save_spec") and (recorded := model.save_spec()):
        return recorded[0][0]
    if len(shapes := getattr(model, "_build_shapes_dict", None) or {}) == 1:
        return _specs(next(iter(shapes.values())), model.input_dtype)
    raise Error(
        "the shapes of its inputs are unknown; call it once, or pass tf.function(model).get_concrete_function(x)"
    )


def _specs(shapes: Any, dtype: str) -> Any:
    """Return specs for a subclassed model of Keras 3, which remembers only the shapes of its first call."""
    if isinstance(shapes, Mapping):
        return {key: _specs(each, dtype) for key, each in shapes.items()}
    if all(isinstance(size, int | None) for size in shapes):
        return tf.TensorSpec([None, *shapes[1:]][: len(shapes)], dtype)
    return [_specs(each, dtype) for each in shapes]


def _output_names(model: Any) -> list[str]:
    return list(getattr(getattr(model, "_functional", model), "output_names", None) or ())


def _named(refs: Sequence[Ref], structure: Any, own_names: Sequence[str], kind: str) -> dict[str, Ref]:
    """Name tensors by a dict's keys, else by the layers' names, else by position."""
    keys = sorted(map(str, structure)) if isinstance(structure, Mapping) else []
    names = next((each for each in (keys, own_names) if len(each) == len(refs) and all(each)), [kind] * len(refs))
    counts = Counter(names)
    return {f"{name}_{n}" if counts[name] > 1 else name: refs[n] for n, name in enumerate(names)}
