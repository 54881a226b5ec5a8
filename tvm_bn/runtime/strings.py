"""Pass strings to and from generated code. All inputs share one pool of bytes, and so do all outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base.strings import as_objects, encoded, packed, unpacked
from .artifact import Description


def bound(description: Description, run: Callable[[Sequence[Any]], list[Any]]) -> Callable[..., list[Any]]:
    """Return a function that calls the code with strings in place of their spans and pools."""
    labels = {n: f"input {description.inputs[n].name!r}" for n in description.string_inputs}
    given, returned = len(description.given), len(description.returned)

    def pack(inputs: list[Any]) -> list[Any]:
        arrays = [x if type(x := inputs[n]) is np.ndarray and x.dtype == object else as_objects(x) for n in labels]
        # With few sizes of pool, the layout of memory is seldom computed anew.
        try:
            spans, pool = packed(np.concatenate(arrays, None).tolist(), rounds_up=True)
        except TypeError:
            spans, pool = packed([x for each in map(encoded, arrays, labels.values()) for x in each], rounds_up=True)
        end = 0
        for n, array in zip(labels, arrays, strict=True):
            inputs[n] = spans[end : (end := end + array.size)].reshape(array.shape)
        inputs.insert(given, pool)
        return inputs

    def call(inputs: Sequence[Any]) -> list[Any]:
        outputs = run(pack(list(inputs)) if labels else inputs)
        if description.string_outputs:
            content = outputs.pop(returned).tobytes()
            for n in description.string_outputs:
                outputs[n] = unpacked(outputs[n], content)
        return outputs

    return call if labels or description.string_outputs else run
