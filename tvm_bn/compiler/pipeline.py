"""Offer our rewrites and schedules as a Relax pass, for TVM's own build."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass, PassContext, Sequential, module_pass
from tvm.relax.backend.cpu_generic import pipeline as cpu_passes
from tvm.target import Target

from ..base.errors import Error
from ..codegen import backends, llvm, stock
from ..rewrites import rewrite
from ..schedules.cpu import CpuScheduler
from ..schedules.scheduler import Fusion


def pipeline(target: str | Mapping[str, Any] | Target) -> Pass:
    """Return a Relax pipeline for `tvm.compile(mod, target, relax_pipeline=...)`, which must get the same CPU target.

    As everywhere in TVM, and unlike in `tvm_bn.compile`, a bare `"llvm"` is the baseline of this architecture.
    """
    resolved = backends.resolve({"kind": target} if target == "llvm" else target)
    if (backend := backends.backend(resolved)) is not llvm:
        raise Error(f"the pipeline is for CPUs, but the target is {backend.RUNTIME.name}; use tvm_bn.compile for that")
    # TVM's runtime does not ask Linux for AMX's registers, and its build lacks our bfloat16 dot product.
    machine = replace(llvm.scheduler(resolved).machine, has_amx=False, has_bfloat16_dot=False)
    # The other passes, and prepacking, need our own memory planner.
    passes = Fusion.GROUP_NORMS, Fusion.ROW_REDUCTIONS, Fusion.NORM_EPILOGUES, Fusion.PROLOGUES
    scheduler = CpuScheduler(machine, passes, prepacks=False)

    def run(mod: tvm.IRModule, context: PassContext) -> tvm.IRModule:
        with resolved:
            mod = Sequential(cpu_passes.library_dispatch_passes(resolved))(mod)
            # A caller's own context could switch off passes on which our lowering depends.
            with PassContext(opt_level=3):
                mod = stock.with_kernels(rewrite(mod), scheduler)
            return Sequential([*_calls_with_destinations(), *cpu_passes.finalize_passes(resolved)])(mod)

    return module_pass(run, opt_level=0, name="tvm_bn.pipeline")


def _calls_with_destinations() -> list[Pass]:
    """Return TVM's own passes, except that reshapes stay views, so no kernel need be examined for one."""
    return [
        relax.transform.LegalizeOps(skip_ops=["relax.reshape"]),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
    ]
