"""Run an exported library from C, on this CPU or on an emulated one."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from harness import graph_of, tf

import tvm_bn
from tvm_bn.base.arrays import BFLOAT16
from tvm_bn.runtime import host

HERE = Path(__file__).parent
# Where Debian's libc6-arm64-cross puts the C library.
ARM_ROOT = Path("/usr/aarch64-linux-gnu")
# For each CPU: its architecture, how to start a program on it, and the code that the library must choose there.
CPUS = {
    "native": ("x86-64", [], None),
    "haswell": ("x86-64", ["qemu-x86_64", "-cpu", "Haswell-v4"], "avx2"),
    "nehalem": ("x86-64", ["qemu-x86_64", "-cpu", "Nehalem"], "sse2"),
    "cortex-a53": ("aarch64", ["qemu-aarch64", "-L", ARM_ROOT, "-cpu", "cortex-a53"], "neon"),
    "neoverse-n1": ("aarch64", ["qemu-aarch64", "-L", ARM_ROOT, "-cpu", "neoverse-n1"], "neon"),
}


def needs(*programs):
    missing = [each for each in programs if not (shutil.which(each) or Path(each).exists())]
    is_unfit = host.architecture() != "x86_64-linux" or (missing and "CI" not in os.environ)
    return pytest.mark.skipif(bool(is_unfit), reason=f"needs x86-64 Linux with {', '.join(map(str, programs))}")


needs_qemu = needs("qemu-x86_64", "qemu-aarch64", ARM_ROOT / "lib/libc.so.6")


def run(*command, cwd=None, **settings):
    done = subprocess.run(command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@functools.cache
def _caller(architecture):
    """Built once, against a library that stands in for the others."""
    kept = tempfile.TemporaryDirectory()
    tvm_bn.export(graph_of(tf.negative, np.float32([1]))[0], kept.name, architecture)
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{architecture.replace('-', '_')}-linux-gnu.2.17"]
    run(*compiler, "-O1", "-s", "-I.", HERE / "calls.c", "libmodel.so", "-o", "calls", cwd=kept.name)
    Path(kept.name, "libmodel.so").unlink()
    return kept


def results(folder, cpu, calls, outputs, level=None, **settings):
    """The `outputs` arrays of each call, whose feeds are in the order of the inputs."""
    architecture, emulator, usual = CPUS[cpu]
    files = []
    for number, feeds in enumerate(calls):
        for position, x in enumerate(feeds.values()):
            np.save(path := folder / f"in_{number}_{position}.npy", np.asarray(x, order="C"))
            files.append(path)
        files += [folder / f"out_{number}_{position}.npy" for position in range(outputs)]
    done = run(*emulator, Path(_caller(architecture).name, "calls"), *files, LD_LIBRARY_PATH=str(folder), **settings)
    assert done.stdout.startswith(level or usual or settings.get("TVM_BN_INSTRUCTIONS", ""))

    def read(path):
        return y.view(BFLOAT16) if (y := np.load(path)).dtype.kind == "V" else y

    return [[read(folder / f"out_{number}_{n}.npy") for n in range(outputs)] for number in range(len(calls))]
