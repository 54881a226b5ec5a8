"""The arguments and options that commands share, and the parsing of their values."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..base.errors import Error
from ..base.files import local_path

Graph = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        parser=local_path,
        help="A .pb, .pbtxt, .keras, .h5, .tflite or .meta file, a SavedModel, or a tfjs model.",
    ),
]
AnyModel = Annotated[
    Path, typer.Argument(metavar="MODEL", parser=local_path, help="A TensorFlow model, or a file written by compile.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1,49,10", help="An input's shape; ? for a dynamic dimension. Cuts the graph there."
    ),
]
Outputs = Annotated[list[str] | None, typer.Option("--output", metavar="NAME", help="A tensor to compute.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FILE",
        help="Data, as .npy, .npz, lines of .txt, or TFRecord (a glob for shards). FILE#KEY picks an array or a "
        "feature. A lone FILE serves every input by name.",
    ),
]
BatchSize = Annotated[int | None, typer.Option(metavar="N", help="Take the data this many examples at a time.")]
ReadSize = Annotated[int, typer.Option(metavar="N", help="Read this many examples at a time.")]
GraphOut = Annotated[
    Path, typer.Option("-o", metavar="FILE", parser=local_path, help="Where to write the GraphDef: .pb or .pbtxt.")
]
Constants = Annotated[
    list[str] | None, typer.Option("--constant", metavar="NAME=VALUE", help="Pin a placeholder to a value, in JSON.")
]
Signature = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Which signature to use. Repeat it to compile or export several as one model."),
]
Tags = Annotated[
    list[str] | None, typer.Option("--tags", metavar="serve,gpu", help="Which of a SavedModel's graphs to use.")
]
Target = Annotated[str, typer.Option(help="llvm (this CPU), cuda (this GPU), wasm, or a TVM target in JSON.")]
Tune = Annotated[float, typer.Option(metavar="SECONDS", help="Spend this long timing plans on this machine.")]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS|N", help="Use the workers of this Dask scheduler, or start N on this machine."),
]


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals) or name in pairs:
            raise Error(f"{flag} takes NAME=VALUE, once for each name, but got {text!r}")
        pairs[name] = value
    return pairs


def parse_options(
    shape: list[str] | None,
    output: Any,
    constant: list[str] | None,
    signature: list[str] | None,
    tags: list[str] | None,
) -> dict[str, Any]:
    shapes = {name: _shape(name, text) for name, text in _pairs("--shape", shape).items()}
    texts = _pairs("--constant", constant).items()
    constants = {name: _json("--constant", text if '"' in text else text.lower()) for name, text in texts}
    return {
        "shape": shapes or None,
        "outputs": output or None,
        "constants": constants or None,
        "signature": signature[0] if signature and len(signature) == 1 else signature or None,
        "tags": [tag.strip() for text in tags for tag in text.split(",") if tag.strip()] if tags else None,
    }


def _shape(name: str, text: str) -> list[int | None]:
    try:
        return [None if size.strip() in ("?", "None") else int(size) for size in text.split(",")] if text else []
    except ValueError:
        raise Error(f"--shape takes integers and commas, as in {name}=1,49,10, but got {text!r}") from None


def _json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Error(f"{flag} takes JSON, but got {text!r}: {error}") from None


def parse_target(text: str) -> Any:
    return _json("--target", text) if text.lstrip().startswith("{") else text


def parse_inputs(texts: list[str] | None) -> dict[str, str] | str:
    from ..tools.data import locate

    return texts[0] if texts and len(texts) == 1 and locate(texts[0])[0] else _pairs("--input", texts)
