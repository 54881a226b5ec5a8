"""Run the table of cases on the GPU schedules: through OpenCL, emulated, compiled by nvcc, and on a real GPU."""

import cases
import numpy as np
import pytest
from gpu_support import (
    SM_90,
    assert_compiles_without_spills,
    compile_published,
    feeds_of_other_batches,
    is_for_cuda,
    needs_nvcc,
    sampled,
)
from harness import Case, assert_all_match, published_model, published_models, run_in_tensorflow, with_dynamic_shapes
from opencl_runner import OpenClModel

import tvm_bn

CASES, BATCHED = (list(filter(is_for_cuda, each)) for each in (cases.CASES, cases.BATCHED))
FAILURES = [(case, pattern) for case, pattern in cases.FAILURES if is_for_cuda(case)]


def assert_runs_at_any_batch_size(model, case):
    for feeds in feeds_of_other_batches(case):
        assert_all_match(model.run(feeds), case.expected(feeds))


@pytest.mark.parametrize("case", sampled(CASES, every=28, largest=5))
def test_opencl_matches_tensorflow(case):
    assert_all_match(OpenClModel.of(lambda: case.compile(SM_90)).run(case.feeds()), case.expected())


@pytest.mark.parametrize("case", sampled(BATCHED, every=41, largest=2))
def test_opencl_runs_at_any_batch_size(case):
    assert_runs_at_any_batch_size(OpenClModel.of(lambda: case.compile(SM_90, dynamic_batch=True)), case)


@pytest.mark.parametrize(
    "case", sampled([Case(*each[:2], each[2:]) for each in cases.DYNAMIC if "found_" not in each[0]], 11)
)
def test_opencl_runs_at_any_size(case):
    mod, calls = with_dynamic_shapes(case.function, *case.specs)
    model = OpenClModel.of(lambda: tvm_bn.compile(mod, SM_90))
    for feeds, expected in calls:
        assert_all_match(model.run(feeds), expected)


@pytest.mark.parametrize("case", sampled(CASES, every=101))
def test_emulated_cuda_matches_tensorflow(case, fake_gpu):
    assert_all_match(case.compile(SM_90).run(case.feeds()), case.expected())


@pytest.mark.parametrize(
    "name", ["overflow-int8", "overflow-uint16", "negation", "reductions-uint8", "reductions-bool"]
)
def test_emulated_cuda_is_exact_on_narrow_types(name, fake_gpu):
    """The emulator never runs a warp in lockstep, so a reduction that counts on that fails."""
    (case,) = (case for case in CASES if case.name == f"narrow-{name}")
    assert_all_match(case.compile(SM_90).run(case.feeds()), case.expected())


@pytest.mark.parametrize(("case", "pattern"), FAILURES[::11], ids=[str(case) for case, _ in FAILURES[::11]])
def test_emulated_cuda_fails_where_tensorflow_does(case, pattern, fake_gpu):
    model = case.compile(SM_90, dynamic_batch=True)
    with pytest.raises(tvm_bn.Error, match=pattern):
        model.run(case.feeds())


@needs_nvcc
@pytest.mark.parametrize("case", sampled(CASES, every=74))
def test_nvcc_compiles_without_spills(case, tmp_path):
    assert_compiles_without_spills(case.compile(SM_90, dynamic_batch=True).source(), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gpu_matches_tensorflow(case, real_gpu):
    assert_all_match(case.compile("cuda").run(case.feeds()), case.expected())
    if case.batched:
        assert_runs_at_any_batch_size(case.compile("cuda", dynamic_batch=True), case)


@needs_nvcc
def test_ds_cnn_s_compiles_without_spills(tmp_path):
    assert_compiles_without_spills(compile_published("ds_cnn_s").source(), tmp_path)


@pytest.mark.parametrize("name", published_models())
def test_published_models_build(name):
    assert "__global__" in compile_published(name).source()


def test_ds_cnn_s_matches_tensorflow():
    entry, model = published_model("ds_cnn_s"), OpenClModel.of(lambda: compile_published("ds_cnn_s"))
    (port,) = model.description.inputs
    feeds = {port.name: np.random.default_rng(0).standard_normal(port.shape, "float32")}
    assert_all_match(model.run(feeds), run_in_tensorflow(entry["path"], feeds, entry["outputs"]))
