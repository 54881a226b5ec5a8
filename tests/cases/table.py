"""The lists of cases, and the functions that add to them."""

from harness import Case

CASES = []
# Pairs of a case and a pattern for the message with which compiling it is refused.
REFUSALS = []
# The same, for cases that compile and then fail to run, as they do in TensorFlow.
FAILURES = []
# The name, the function, the shapes of its inputs with `None` for dynamic dimensions, and the shapes for each call.
DYNAMIC = []
# Cases on strings, which only CPUs and WebAssembly run.
TEXT = []


def dynamic(name, function, shapes, calls):
    DYNAMIC.append((name, function, shapes, calls))


def case(name, function, *specs, **options):
    CASES.append(Case(name, function, specs, **options))


def refusal(name, pattern, function, *specs):
    REFUSALS.append((Case(name, function, specs), pattern))


def failure(name, pattern, function, *specs, batched=0):
    FAILURES.append((Case(name, function, specs, batched), pattern))
