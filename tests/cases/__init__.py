"""The one table of test cases, one module for each family. Every target runs all of it against live TensorFlow."""

import importlib
import pkgutil

import pytest

from .table import CASES, DYNAMIC, FAILURES, REFUSALS, TEXT

__all__ = ["BATCHED", "CASES", "DYNAMIC", "FAILURES", "REFUSALS", "TEXT", "in_turn"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)

BATCHED = [case for case in CASES if case.batched]


def in_turn(cases, target, *more, every=1):
    """Return pytest parameters for one target. All run with `-m ''`; by default each target takes a share."""
    turn = ("host", "haswell", "aarch64", "wasm").index(target)

    def marks(number, case):
        is_batch_norm = case.name.startswith(("batch_norm-", "batch_norm_grad-"))
        return [pytest.mark.slow] * bool((number + turn) % (max(7, 3 * every) if is_batch_norm else every))

    return [pytest.param(case, *more, id=f"{case}-{target}", marks=marks(n, case)) for n, case in enumerate(cases)]
