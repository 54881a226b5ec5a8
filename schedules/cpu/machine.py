"""What CPU schedules need to know of a target."""

from __future__ import annotations

from dataclasses import dataclass

from tvm.target import Target, codegen

from ..dots import Dot, available


@dataclass(frozen=True)
class Machine:
    # How many float32 values fill one vector register, and how many such registers there are.
    lanes: int
    registers: int
    is_x86: bool
    threaded: bool = True
    # Of the last level that is much faster than memory.
    cache_bytes: int = 32 << 20
    dots: tuple[Dot, ...] = ()

    @classmethod
    def of(cls, target: Target) -> Machine:
        features = codegen.llvm_get_cpu_features(target)
        lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
        return cls(
            lanes,
            32 if "avx512f" in features or "neon" in features else 16,
            "sse2" in features,
            dots=available(features),
        )
