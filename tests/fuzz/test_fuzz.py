"""Random graphs of every family of ops, against guard pages. A seed fixes the graph, its data and its CPU target."""

import re

import pytest
from graphs import verdicts

SEEDS, IN_DEFAULT_RUN = 5000, 50
# The stated limits that these graphs can meet: the gradient of a loop whose count is not fixed, sizes that
# broadcast only for some inputs, and area resizing of an image whose size is free.
LIMITS = "a list changes its length|do not broadcast|how many inputs an output covers"


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= IN_DEFAULT_RUN)) for seed in range(SEEDS)]
)
def test_matches_tensorflow_or_refuses(seed):
    for verdict in verdicts(seed):
        assert re.search(f"^(matches|both refuse|only TensorFlow refuses)$|{LIMITS}", verdict)
