"""Suggest options that cut the graph after decoding ops and input pipelines, which are not compiled."""

from collections.abc import Sequence

from ..graph import schema
from ..graph.schema import NodeDef
from .values import Remedy

_IMAGES = ("DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeBmp", "DecodeImage", "DecodeWebP")
_PIPELINES = (
    *("IteratorGetNext", "IteratorGetNextSync", "QueueDequeue", "QueueDequeueV2"),
    *("QueueDequeueMany", "QueueDequeueManyV2", "QueueDequeueUpTo", "QueueDequeueUpToV2"),
)
DECODERS = (*_PIPELINES, *_IMAGES, "DecodeGif", "DecodeWav", "DecodeRaw")
_COMMON_SAMPLE_RATE = 16000


def advice(node: NodeDef, wanted: Sequence[bool]) -> tuple[str, Remedy]:
    """Say how to feed a node's outputs instead. `wanted` tells which of them are read."""
    if node.op in _PIPELINES:
        shapes = {f"{node.name}:{port}": _recorded(node, port) for port, is_read in enumerate(wanted) if is_read}
        return f"Input pipelines are not run, so feed what {node.name!r} gives instead", Remedy(shapes, {})
    rate = {f"{node.name}:1": _COMMON_SAMPLE_RATE} if any(wanted[1:]) else {}
    message = (
        f"Files are not decoded, so feed what {node.name!r} gives instead{', at its own sample rate' * bool(rate)}"
    )
    return message, Remedy({f"{node.name}:0": _sizes(node)} if wanted[0] else {}, rate)


def _recorded(node: NodeDef, port: int) -> Sequence[int | None] | None:
    """Return the shape of an output. A queue has shapes only if saved with them, as checkpoints are."""
    recorded = [schema.decode(node.attr[key]) for key in ("output_shapes", "_output_shapes") if key in node.attr]
    return next((shapes[port] for shapes in recorded if port < len(shapes)), None)


def _sizes(node: NodeDef) -> Sequence[int | None] | None:
    if node.op == "DecodeWav":
        sizes = [schema.attribute(node, f"desired_{what}") for what in ("samples", "channels")]
        return [size if size > 0 else None for size in sizes]
    if node.op in _IMAGES:
        # Where the file decides, colour is the usual case.
        return None, None, schema.attribute(node, "channels") or 3
    return (None, None, None, 3) if node.op == "DecodeGif" else None
