"""Write files so that a failure leaves the old content in place."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from .errors import Error

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    destination = Path(path).resolve()
    draft = destination.parent / f".{secrets.token_hex(8)}.part"
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"cannot write {path}: it exists and is not a regular file")
        with draft.open("xb") as file:
            try:
                yield file
                file.close()
                draft.replace(destination)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def check_folder(folder: Path) -> None:
    """Refuse now a path at which no folder can be."""
    try:
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror or error}") from error
    if not nearest.is_dir():
        culprit = "this" if nearest == folder else nearest
        raise Error(f"cannot write {folder}: it must be a folder, but {culprit} is a file")


def write_together(folder: Path, contents: Mapping[str, bytes | memoryview]) -> None:
    """No file takes its place until all are written, and then the last goes first. Makes the folder if need be."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as drafts:
            for name, content in contents.items():
                draft = drafts.enter_context(replacing(folder / name))
                draft.write(content)
                draft.flush()
    except BaseException as error:
        for each in missing:
            with suppress(OSError):
                each.rmdir()
        if isinstance(error, OSError):
            raise Error(f"cannot write {folder}: {error.strerror or error}") from error
        raise
