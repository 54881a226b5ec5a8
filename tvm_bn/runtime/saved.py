"""Read and write the saved-model file: a shared library, followed by a trailer that the system's loader ignores.

`docs/saved-models.md` specifies the format.
"""

import hashlib
import importlib.metadata
import io
import json
import struct
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..base.errors import Error
from ..base.files import PathLike, replacing
from .allocation import aligned_bytes
from .artifact import Artifact, Description, Port, appended

FORMAT_VERSION = 4
MAGIC = b"TVM_BN\r\n"

# The sizes of the library, the weights, the source and the description; then the checksum of all before it.
_SIZES = struct.Struct("<4Q")
_CHECKSUM_BYTES = 32
# These stay the last bytes in every format version.
_END = struct.Struct("<Q8s")


def write(artifact: Artifact, path: PathLike) -> None:
    libraries = [code.library() for _, code in artifact.signatures]
    sources = [zlib.compress(code.source().encode(), 1) for _, code in artifact.signatures]
    weights, current = appended(artifact.weights, artifact.current)
    signatures = [
        asdict(description) | {"library_bytes": len(library), "source_bytes": len(source)}
        for (description, _), library, source in zip(artifact.signatures, libraries, sources, strict=True)
    ]
    fields = {"signatures": signatures, "weight_bytes": artifact.weights.size, "current": current}
    text = json.dumps(fields | {"tvm_version": importlib.metadata.version("apache-tvm")})
    sections: list[bytes | memoryview] = [b"".join(libraries), weights.data, b"".join(sources), text.encode()]
    checksum = hashlib.sha256()
    with replacing(path) as file:
        for part in (*sections, _SIZES.pack(*map(len, sections))):
            checksum.update(part)
            file.write(part)
        file.write(checksum.digest() + _END.pack(FORMAT_VERSION, MAGIC))


def is_saved_model(path: PathLike) -> bool:
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            return _version(file) is not None
    except OSError:
        return False


def read(path: PathLike) -> Artifact:
    """Read and verify the whole file, without running any of its code."""
    if Path(path).exists() and not Path(path).is_file():
        raise Error(f"cannot read {path}: it is not a regular file")
    try:
        with Path(path).open("rb") as file:
            version = _version(file)
            if version is None:
                raise Error(f"{path} is not a model saved by tvm_bn, or its end is cut off")
            if not 1 <= version <= FORMAT_VERSION:
                raise Error(
                    f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}; "
                    "upgrade tvm-bn, unless the file is damaged"
                )
            sections = _read_sections(file)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    if sections is None:
        raise Error(f"{path} is damaged: its content does not match its checksum")
    *binaries, text = sections
    fields = json.loads(text.tobytes())
    return _artifact(fields if version > 2 else _migrated(fields, *map(len, binaries)), *binaries)


def _migrated(fields: dict[str, Any], library_bytes: int, weight_bytes: int, source_bytes: int) -> dict[str, Any]:
    """Bring the description of format 1 or 2 up to date. It has one signature, which rewrites all of its state."""
    del fields["tvm_version"]
    fields |= {"library_bytes": library_bytes, "source_bytes": source_bytes}
    fields["updates"] = [(n, False) for n in range(len(fields.get("state", ())))]
    return {"signatures": [fields], "weight_bytes": weight_bytes, "current": {}}


def _artifact(fields: dict[str, Any], libraries: np.ndarray, weights: np.ndarray, sources: np.ndarray) -> Artifact:
    library, source, signatures = io.BytesIO(libraries.data), io.BytesIO(sources.data), []
    for each in fields["signatures"]:
        code = _Stored(library.read(each.pop("library_bytes")), source.read(each.pop("source_bytes")))
        ports = {side: [Port(*port) for port in each[side]] for side in ("inputs", "outputs")}
        signatures.append((Description(**each | ports), code))
    variables = {name: port for description, _ in signatures for name, port in description.variables.items()}
    current = {name: variables[name].within(weights, offset) for name, offset in fields["current"].items()}
    (description, code), *others = signatures
    return Artifact(description, weights[: fields["weight_bytes"]], code, others, current)


def _version(file: BinaryIO) -> int | None:
    if file.seek(0, 2) < _END.size:
        return None
    file.seek(-_END.size, 2)
    version, magic = _END.unpack(file.read())
    return int(version) if magic == MAGIC else None


def _read_sections(file: Any) -> list[Any] | None:
    body = file.seek(0, 2) - _END.size - _CHECKSUM_BYTES - _SIZES.size
    if body < 0:
        return None
    file.seek(body)
    table, expected = file.read(_SIZES.size), file.read(_CHECKSUM_BYTES)
    if sum(sizes := _SIZES.unpack(table)) != body:
        return None
    file.seek(0)
    sections, checksum = [aligned_bytes(size) for size in sizes], hashlib.sha256()
    for section in sections:
        file.readinto(section.data)
        checksum.update(section.data)
    checksum.update(table)
    return sections if checksum.digest() == expected else None


@dataclass(frozen=True)
class _Stored:
    shared_library: bytes
    compressed_source: bytes

    def library(self) -> bytes:
        return self.shared_library

    def source(self) -> str:
        return zlib.decompress(self.compressed_source).decode()
