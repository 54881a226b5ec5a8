"""Run a `.tflite` file in LiteRT, to compare with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as bindings
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

from ..base.errors import Error, listing
from ..frontend.graph import Ref
from ..frontend.lite import flatbuffer
from ..frontend.lite.flatbuffer import DETECTION, integers, operator_name
from ..frontend.source import Lite
from ..runtime import host
from .oracle import Form, Request, Run

NAME = "LiteRT"
# LiteRT's default, and the kernels that it has without XNNPACK, which round in another way.
KERNELS = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)

_SIGNATURE = "tvm_bn"
_CODES = [getattr(bindings.TensorType, name) for name in ("INT4", "INT8", "UINT8", "INT16")]


def forms(lite: Lite, request: Request, *, alternative: bool) -> Iterator[Form]:
    if unknown := [str(ref) for ref in (*request.feeds, *request.fetches) if ref not in lite.tensors]:
        raise Error(f"{listing(unknown)} is no tensor of the file, so LiteRT cannot give or take it")
    feeds, fetches = ([lite.tensors[ref] for ref in refs] for refs in (request.feeds, request.fetches))
    for resolver in KERNELS[alternative:]:
        threads = host.thread_count() if request.optimized else 1
        options = {"experimental_op_resolver_type": resolver, "num_threads": threads}
        yield Form(partial(_running, lite, feeds, fetches, options))


def quantized_tensors(lite: Lite) -> set[Ref] | None:
    """Those that hold codes, or `None` if nothing in the whole model does."""
    subgraphs = flatbuffer.unpacked(lite.content).subgraphs

    def has_codes(entry: Any) -> bool:
        return entry.type in _CODES and entry.quantization is not None and bool(np.any(entry.quantization.scale))

    if not any(has_codes(entry) for subgraph in subgraphs for entry in subgraph.tensors or ()):
        return None
    return {ref for ref, n in lite.tensors.items() if has_codes(subgraphs[lite.subgraph].tensors[n])}


@contextmanager
def _running(lite: Lite, feeds: list[int], fetches: list[int], options: dict[str, Any]) -> Iterator[Run]:
    model = flatbuffer.unpacked(lite.content)
    subgraph = model.subgraphs[lite.subgraph]
    detectors = [each for each in subgraph.operators or () if operator_name(model, each) == f"CUSTOM {DETECTION}"]
    is_whole = {*feeds} == {*integers(subgraph.inputs)} and {*fetches} <= {*integers(subgraph.outputs)}
    if is_whole and lite.subgraph == 0:
        call = _plain(Interpreter(model_content=lite.content, **options), feeds, fetches)
    else:
        content = _with_signature(model, lite.subgraph, feeds, fetches)
        call = _by_signature(Interpreter(model_content=content, **options), feeds, fetches)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        results = dict(zip(fetches, call(*arrays), strict=True))
        for detector in detectors:
            _clear_unused(detector, results)
        return [results[n] for n in fetches]

    yield run


def _clear_unused(detector: Any, results: dict[int, np.ndarray]) -> None:
    """LiteRT leaves the places after the last detection unwritten."""
    *lists, count = integers(detector.outputs)
    options = flexbuffers.Loads(bytes(integers(detector.customOptions)))
    places = 1 if options.get("use_regular_nms") else options["max_classes_per_detection"]
    for n in results.keys() & lists if count in results else ():
        results[n][:, int(results[count][0]) * places :] = 0


def _plain(interpreter: Any, feeds: list[int], fetches: list[int]) -> Run:
    shapes: list[tuple[int, ...]] = []

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        if not shapes or shapes != [x.shape for x in arrays]:
            shapes[:] = [x.shape for x in arrays]
            for n, shape in zip(feeds, shapes, strict=True):
                interpreter.resize_tensor_input(n, shape)
            interpreter.allocate_tensors()
        for n, x in zip(feeds, arrays, strict=True):
            interpreter.set_tensor(n, x)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, fetches))

    return run


def _by_signature(interpreter: Any, feeds: list[int], fetches: list[int]) -> Run:
    runner = interpreter.get_signature_runner(_SIGNATURE)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        results = runner(**{f"t{n}": x for n, x in zip(feeds, arrays, strict=True)})
        return [results[f"t{n}"] for n in fetches]

    return run


def _with_signature(model: Any, index: int, feeds: list[int], fetches: list[int]) -> bytes:
    """The file with one subgraph cut down to what leads from `feeds` to `fetches`, or updates variables."""
    subgraph = model.subgraphs[index]
    operators, known = [], {*feeds}
    produced = {n for operator in subgraph.operators or () for n in integers(operator.outputs)}
    produced.update(integers(subgraph.inputs))
    for operator in subgraph.operators or ():
        if produced.intersection(integers(operator.inputs)) <= known:
            operators.append(operator)
            known.update(integers(operator.outputs))
    needed, subgraph.operators = {*fetches} - {*feeds}, []
    for operator in reversed(operators):
        if not (outputs := integers(operator.outputs)) or needed.intersection(outputs):
            subgraph.operators.insert(0, operator)
            needed.update({*integers(operator.inputs)} - {*feeds})
    subgraph.inputs, subgraph.outputs = feeds, list(dict.fromkeys(fetches))
    ports = ([bindings.TensorMapT(f"t{n}", n) for n in side] for side in (subgraph.inputs, subgraph.outputs))
    model.signatureDefs = [bindings.SignatureDefT(*ports, _SIGNATURE, index)]
    return packed(model)


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), flatbuffer.IDENTIFIER)
    return bytes(builder.Output())
