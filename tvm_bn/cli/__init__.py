"""The entry point of the `tvm-bn` command, which turns every error into one line and an exit status."""

import io
import sys
import warnings
from collections.abc import Sequence

import typer

from ..base.errors import Error, cause, require_linux
from ..base.flags import in_command
from .commands import REFUSED, app, complain


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables and node names go beyond what some locales can encode.
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings(), in_command():
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            require_linux()
            return int(app(list(arguments) or ["--help"], prog_name="tvm-bn", standalone_mode=False) or 0)
        except Error as error:
            complain("error", error)
        except OSError as error:
            complain("error", cause(error))
        except MemoryError:
            complain("error", "out of memory")
        except typer.TyperException as error:
            complain("error", f"{error.format_message()} See tvm-bn --help.")
    return REFUSED
