"""Find all the options that a refused model needs, by converting it with those found so far."""

import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tvm.ir import Expr

from ..base.errors import Error
from ..base.flags import as_flags
from ..ir.operators import shape_of
from .emit.values import Strings, failures, origins
from .graph.interface import Interface, find, input_names, resolve
from .graph.source import Source

if TYPE_CHECKING:
    from .convert import Conversion

# The ranks to try for an input that declares none, the most usual first.
_RANKS = (2, 4, 3, 1, 5, 0)
_SCALAR_NAME = re.compile(r"(?i)prob|rate|drop|keep|phase")
_TRAINING_NAME = re.compile(r"(?i)train|learning|phase")


def advice(source: Source, interface: Interface, refused: "Conversion", convert: Callable[..., "Conversion"]) -> str:
    """Return a sentence with the options that lead further, or nothing if none does."""
    shapes: dict[str, Any] = {}
    constants: dict[str, Any] = {}

    def attempt(more_shapes: dict[str, Any], more_constants: dict[str, Any]) -> "Conversion | None":
        shape, outputs, pinned = interface.options
        try:
            with warnings.catch_warnings(action="ignore"):
                return convert(
                    source,
                    resolve(
                        source, {**shape, **shapes, **more_shapes}, outputs, {**pinned, **constants, **more_constants}
                    ),
                )
        except Error:
            return None

    def with_best_rank(name: str) -> "Conversion | None":
        """Give an input the rank at which most of the graph converts, and the sizes that the graph then demands."""
        tried: list[Conversion] = []
        for rank in sorted(_RANKS, key=lambda each: bool(each) and bool(_SCALAR_NAME.search(name))):
            tried += filter(None, [attempt({name: (None,) * rank}, {})])
            if tried and tried[-1].mod is not None:
                break
        if (best := max(tried, key=_progress, default=None)) is not None:
            (value,) = best.scope.evaluate([find(source, name, input_names(source))])
            value = value.spans if isinstance(value, Strings) else value
            shapes[name] = (
                [x if isinstance(x, int) else None for x in shape_of(value)] if isinstance(value, Expr) else "NHWC"
            )
        return best

    current: Conversion | None = refused
    while current is not None and current.mod is None:
        remedies = [each.remedy for each in origins(failures(current.results)) if each.remedy]
        wanted = {name: shape for each in remedies for name, shape in each.shapes.items() if name not in shapes}
        pinned = {name: value for each in remedies for name, value in each.constants.items() if name not in constants}
        if pinned or any(shape is not None for shape in wanted.values()):
            shapes |= {name: shape for name, shape in wanted.items() if shape is not None}
            constants |= pinned
            current = attempt({}, {})
        elif wanted:
            current = with_best_rank(next(iter(wanted)))
        else:
            break
    switches = _switches(current) if current else []
    # A switch is worth naming if it is what stops the model, or if the user has to add options anyway.
    if switches and (pinning := attempt({}, dict.fromkeys(switches, False))) is not None and pinning.mod is not None:
        flags = as_flags(shapes, constants | dict.fromkeys(switches, False))
        return f"The placeholder {switches[0]!r} switches between training and inference. Add {flags}"
    return f"Add {as_flags(shapes, constants)}" if shapes or constants else ""


def _progress(conversion: "Conversion") -> tuple[bool, int]:
    results = conversion.scope.results.values()
    return conversion.mod is not None, sum(isinstance(each, list) and not failures(each) for each in results)


def _switches(conversion: "Conversion") -> list[str]:
    """Name the inputs that are one bool each. Unless the model fails without it, a name must tell of training."""
    flags = [each.name for each in conversion.inputs if each.dtype == "bool" and each.shape == ()]
    return [name for name in flags if _TRAINING_NAME.search(name)] or flags * (conversion.mod is None)
