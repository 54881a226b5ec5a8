"""Pass strings to and from generated code. All inputs share one pool of bytes, and so do all outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from ..base.strings import BYTES, as_objects, encoded, packed, unpacked
from .artifact import Description


def bound(description: Description, run: Callable[[Sequence[Any]], list[Any]]) -> Callable[..., list[Any]]:
    """Return a function that calls the code with strings in place of their spans and pools."""
    labels = {n: f"input {description.inputs[n].name!r}" for n in description.string_inputs}
    given, returned = ([port.name for port in side] for side in (description.inputs, description.outputs))

    def call(inputs: Sequence[Any]) -> list[Any]:
        if labels:
            inputs, strings, start = list(inputs), [], 0
            for n, label in labels.items():
                inputs[n] = as_objects(inputs[n])
                strings += encoded(inputs[n], label)
            # With few sizes of pool, the layout of memory is seldom computed anew.
            spans, pool = packed(strings, rounds_up=True)
            for n in labels:
                inputs[n], start = spans[start : (end := start + inputs[n].size)].reshape(inputs[n].shape), end
            inputs.insert(given.index(BYTES), pool)
        outputs = run(inputs)
        if description.string_outputs:
            content = outputs.pop(returned.index(BYTES)).tobytes()
            for n in description.string_outputs:
                outputs[n] = unpacked(outputs[n], content)
        return outputs

    return call if labels or description.string_outputs else run
