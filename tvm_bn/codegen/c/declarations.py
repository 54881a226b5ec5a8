"""Write a model's description as C declarations, for the public header and for `runtime/c/api.c`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import numpy as np

from ...base.errors import format_shape
from ...base.state_names import ENTROPY, INTERNAL
from ...runtime import heap
from ...runtime.artifact import Description, Port
from ...sizes import Size
from .levels import Build, Level

WEIGHTS_FILE = "weights.bin"

_FUNCTIONS = {"+": "plus", "-": "minus", "*": "times", "//": "quotient", "%": "modulo"}
_FUNCTIONS |= {"min": "smaller", "max": "larger"}
# Anything else could end a string or a comment, or start an escape or a trigraph.
_UNSAFE = re.compile(rb"""[^ -~]|["\\?*]""")


def literal(text: str) -> str:
    """Quote a user's text as a C string, which is also harmless inside a comment."""
    return '"' + _UNSAFE.sub(lambda match: b"\\%03o" % match[0][0], text.encode()).decode() + '"'


def entry_name(name: str, signature: int, level: Level) -> str:
    return f"tvm_bn_run_{name}_{signature}_{level.name}"


def header(template: str, signatures: Sequence[Sequence[Build]]) -> str:
    def listed(kind: str, ports: Iterable[Port]) -> Iterator[str]:
        for number, port in enumerate(ports):
            shape = [size if isinstance(size, int) else None for size in port.shape]
            yield f"{kind} {number}: {literal(port.name)}, {port.dtype}{format_shape(shape)}"

    descriptions, lines = [builds[0].description for builds in signatures], []
    for number, each in enumerate(descriptions):
        lines += [f"Signature {number}: {literal(each.signature)}"] * bool(each.signature)
        lines += [*listed("Input", each.given), *listed("Output", each.returned)]
    variables = [port for port, _ in _variables(descriptions) if not port.name.startswith(INTERNAL)]
    fields = {
        "PORTS": "\n * ".join([*lines, *listed("Variable", variables)]),
        "INPUTS": str(len(descriptions[0].given)),
        "OUTPUTS": str(len(descriptions[0].returned)),
        "SIGNATURES": str(len(descriptions)),
        "VARIABLES": str(len(variables)),
        "LEVELS": ", ".join(literal(build.level.name) for build in signatures[0]),
    }
    return re.sub(r"@(\w+)@", lambda match: fields[match[1]], template)


def source(signatures: Sequence[Sequence[Build]], name: str) -> str:
    descriptions, sizes = [builds[0].description for builds in signatures], _Sizes()
    variables = _variables(descriptions)
    numbers = {port.name: n for n, (port, _) in enumerate(variables)}
    counts = {"VARIABLES": len(variables), "ENTROPY": numbers.get(ENTROPY, -1)}
    counts["MAX_INPUTS"] = max(len(each.inputs) for each in descriptions)
    counts["MAX_OUTPUTS"] = max(len(each.outputs) for each in descriptions)
    counts["MAX_DIMS"] = max(
        len(builds[0].program.size_names) + len(builds[0].description.found) for builds in signatures
    )
    counts["MAX_RANK"] = max(len(port.shape) for each in descriptions for port in each.inputs + each.outputs)
    counts |= {"NO_ROOM": heap.NO_ROOM, "FIRST_HEAP_BYTES": heap.FIRST_BYTES, "HEAP_GROWTH": heap.GROWTH}

    def port(each: Port, offset: int = 0, *, dims: Sequence[str] = ()) -> str:
        shape = _array("int64_t", (size if isinstance(size, int) else -1 for size in each.shape))
        itemsize = f"sizeof({name}_string)" if each.dtype == "string" else np.dtype(each.dtype).itemsize
        told = [literal(each.name), literal(each.dtype), itemsize, len(each.shape), shape]
        return _braced([_braced(told), sizes.add(each.shape, dims), offset])

    def signature(number: int, builds: Sequence[Build]) -> str:
        _, program, description = builds[0]
        dynamic = list(program.size_names.values())
        dims, own = [*dynamic, *description.found], [numbers[each] for each in description.variables]
        axes = [(size, (n, axis)) for n, x in enumerate(description.inputs) for axis, size in enumerate(x.shape)]

        def check(position: int, message: str) -> str:
            compared = description.compared.get(str(position), [])
            return _braced([literal(message), sizes.add(compared, dims), len(compared)])

        def level(build: Build) -> str:
            late = _array(
                "int", (build.description.late_outputs.get(str(n), 0) for n in range(len(description.outputs)))
            )
            start = [literal(build.level.name), build.level.needs, entry_name(name, number, build.level)]
            return _braced([*start, sizes.add([build.description.arena_bytes], dims), late])

        outputs = [*description.returned, *description.outputs[len(description.returned) :]]
        fields = {
            "told": _braced([literal(description.signature), len(description.given), len(description.returned)]),
            "inputs": _array("struct port", (port(each, dims=dims) for each in description.given)),
            "outputs": _array("struct port", (port(each, dims=dims) for each in outputs)),
            "takes_strings": int(bool(description.string_inputs)),
            "gives_strings": int(bool(description.string_outputs)),
            "all_outputs": len(description.outputs),
            "variables": _array("int", own),
            "variable_count": len(own),
            "updates": _array("struct update", (_braced([own[n], int(rows)]) for n, rows in description.updates)),
            "axes": _array("struct axis", (_braced(next(at for size, at in axes if size == x)) for x in dynamic)),
            "dynamic_dims": len(dynamic),
            "found_dims": len(description.found),
            "checks": _array("struct check", (check(*each) for each in enumerate(description.messages))),
            "levels": _array("struct level", map(level, builds)),
        }
        return _braced(f".{key} = {value}" for key, value in fields.items())

    entries = (entry_name(name, n, each.level) for n, builds in enumerate(signatures) for each in builds)
    lines = [
        f"enum {_braced(f'{key} = {count}' for key, count in counts.items())};",
        f"enum {{ LEVELS = {len(signatures[0])} }};",
        f"#define MAX_HEAP_BYTES INT64_C({heap.MAX_BYTES})",
        *(f"int32_t {each}(const void *, int64_t *);" for each in entries),
        _weights(f"tvm_bn_weights_{name}"),
        f"static const struct port *const STATE = {_array('struct port', starmap(port, variables))};",
        f"static const struct signature SIGNATURES[] = {_braced(starmap(signature, enumerate(signatures)))};",
        sizes.function(),
    ]
    return "\n".join(lines) + "\n"


def _variables(descriptions: Sequence[Description]) -> list[tuple[Port, int]]:
    """Return each variable with the offset of its initial value. Those that the API does not show come last."""
    found = {
        name: (port._replace(name=name), offset)
        for each in descriptions
        for (name, port), offset in zip(each.variables.items(), each.state, strict=True)
    }
    return sorted(found.values(), key=lambda each: each[0].name.startswith(INTERNAL))


class _Sizes:
    """A numbered table of every size expression that the library evaluates, for the C function `size_of`."""

    def __init__(self) -> None:
        self._expressions: list[str] = []

    def add(self, sizes: Sequence[Size], dims: Sequence[str]) -> int:
        """Append these sizes over a signature's dimensions, and return the number of the first."""
        self._expressions += (self._expression(size, dims) for size in sizes)
        return len(self._expressions) - len(sizes)

    def function(self) -> str:
        cases = "".join(f"case {n}: return {each};\n" for n, each in enumerate(self._expressions))
        return f"static int64_t size_of(int n, const int64_t *sizes) {{ switch (n) {{\n{cases}default: return 0; }} }}"

    def _expression(self, size: Size, dims: Sequence[str]) -> str:
        if isinstance(size, int):
            return f"bounded({size})"
        if isinstance(size, str):
            return f"sizes[{dims.index(size)}]"
        return f"{_FUNCTIONS[size[0]]}({self._expression(size[1], dims)}, {self._expression(size[2], dims)})"


def _weights(symbol: str) -> str:
    """Embed the weights read-only, so that processes share the pages and read only those that their code uses."""
    lines = ['.pushsection .rodata.weights, \\"a\\"', ".balign 64", f"{symbol}:", f'.incbin \\"{WEIGHTS_FILE}\\"']
    assembly = "\\n".join([*lines, ".byte 0", ".popsection"])
    declaration = f'extern __attribute__((visibility("hidden"))) const char WEIGHTS[] __asm__("{symbol}");'
    return f'__asm__("{assembly}");\n{declaration}'


def _array(kind: str, elements: Iterable[object]) -> str:
    # C has no empty arrays.
    return f"(const {kind}[]){_braced(list(elements) or ['{0}' if kind.startswith('struct') else 0])}"


def _braced(elements: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, elements)) + "}"
