"""Save a WebAssembly model as a folder. JavaScript runs it, through the loader in `web/`."""

import hashlib
import json
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

from ..base.errors import Error, format_shape, listing
from ..base.files import PathLike, check_folder, write_together
from .artifact import Artifact, Description, Port, appended

# The loader checks both.
FORMAT, FORMAT_VERSION = "tvm_bn.wasm", 4
MANIFEST = "model.json"

# JavaScript has no portable array of half-precision floats, so those travel as their bits.
ARRAY_TYPES = {
    **{f"float{bits}": f"Float{bits}Array" for bits in (32, 64)},
    **dict.fromkeys(("float16", "bfloat16"), "Uint16Array"),
    **{f"{kind.lower()}{bits}": f"{kind}{bits}Array" for kind in ("Int", "Uint") for bits in (8, 16, 32)},
    **{f"{kind.lower()}64": f"Big{kind}64Array" for kind in ("Int", "Uint")},
    "bool": "Uint8Array",
    "string": "Strings",
}


def refuse_to_run(artifact: Artifact) -> NoReturn:
    raise Error("a model for wasm runs in JavaScript: save it to a folder, and import model.mjs from there")


def write(artifact: Artifact, path: PathLike) -> None:
    """Write the folder. This replaces the files of an earlier model there, and touches no others."""
    folder, descriptions = Path(path), [description for description, _ in artifact.signatures]
    weights, current = appended(artifact.weights, artifact.current)
    codes = {f"model{f'.{n}' * bool(n)}.wasm": code.library() for n, (_, code) in enumerate(artifact.signatures)}
    binaries: dict[str, Any] = codes | {"weights.bin": weights.data}
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "signatures": list(map(_signature, descriptions, codes)),
        "weightBytes": artifact.weights.size,
        "current": current,
        "files": {
            name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in binaries.items()
        },
    }
    contents = binaries | {
        "model.mjs": _packaged("model.mjs").encode(),
        "model.d.mts": _declarations(descriptions).encode(),
        MANIFEST: json.dumps(manifest).encode(),
    }
    check_folder(folder)
    if (taken := [name for name in contents if (folder / name).exists()]) and not _holds_model(folder):
        raise Error(f"cannot write {folder}: it holds {listing(taken)}, but no model saved by tvm_bn")
    # The manifest is renamed into place first: it marks the others as ours.
    write_together(folder, contents)


def _holds_model(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else None
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.get("format") == FORMAT


def _signature(description: Description, file: str) -> dict[str, Any]:
    def ports(side: list[Port]) -> list[dict[str, Any]]:
        return [port._asdict() | {"array": ARRAY_TYPES[port.dtype]} for port in side]

    return {
        "name": description.signature,
        "file": file,
        "inputs": ports(description.inputs),
        "outputs": ports(description.outputs),
        "state": description.state,
        "updates": description.updates,
        "sizes": description.details["sizes"],
        "arenaBytes": description.arena_bytes,
        "messages": description.messages,
        "compared": description.compared,
        "found": description.found,
        "lateOutputs": description.late_outputs,
        "stringInputs": description.string_inputs,
        "stringOutputs": description.string_outputs,
    }


def _declarations(descriptions: list[Description]) -> str:
    """Write TypeScript declarations. Users' names appear only as escaped literals, in a file that nothing executes."""

    def comment(port: Port) -> str:
        return f"  /** {port.dtype}{format_shape([size if isinstance(size, int) else None for size in port.shape])} */"

    lines, members = [], []
    for number, description in enumerate(descriptions):
        inputs, outputs = f"Inputs{number or ''}", f"Outputs{number or ''}"
        lines += [f"export interface {inputs} {{"]
        for port in description.given:
            lines += [comment(port), f"  {json.dumps(port.name)}: Input<{ARRAY_TYPES[port.dtype]}>;"]
        lines += ["}", "", f"export type {outputs} = ["]
        for port in description.returned:
            lines += [comment(port), f"  Tensor<{ARRAY_TYPES[port.dtype]}>,"]
        lines += ["];", ""]
        if description.signature:
            members.append(f"  readonly {json.dumps(description.signature)}: Signature<{inputs}, {outputs}>;")
    return "\n".join([_packaged("model.d.mts"), *lines, "export interface Signatures {", *members, "}", ""])


def _packaged(name: str) -> str:
    return (files(__package__) / "web" / name).read_text("utf-8")
