"""The CPU that code is generated for."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from sot.ir.dtype import DType

LEVELS = ("avx512", "avx2", "baseline")
_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq")
_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")


@dataclass(frozen=True)
class Target:
    level: str  # one of LEVELS; "baseline" is SSE2, which every x86-64 CPU has
    cpu: str
    features: str
    vector_bytes: int
    register_count: int  # vector registers
    l1_bytes: int  # bytes of data cache
    l2_bytes: int

    def get_lane_count(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


@functools.cache
def get_host_target(max_level: str = "avx512") -> Target:
    """Return the target for the host CPU, with an instruction set no later than `max_level`."""
    name = llvm.get_host_cpu_name()
    caches = _read_cache_sizes()
    if not (triple := llvm.get_process_triple()).startswith("x86_64"):
        raise NotImplementedError(f"code generation requires x86-64, but the target is {triple}")
    features = llvm.get_host_cpu_features()
    host_level = 0 if all(map(features.get, _AVX512)) else 1 if all(map(features.get, _AVX2)) else 2
    level = max(host_level, LEVELS.index(max_level))
    if level == 0:
        return Target("avx512", name, features.flatten(), 64, 32, *caches)
    if level == 1:
        return Target("avx2", "x86-64-v3", "", 32, 16, *caches)
    return Target("baseline", "x86-64", "", 16, 16, *caches)


def _read_cache_sizes() -> tuple[int, int]:
    sizes = {1: 32 << 10, 2: 512 << 10}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, KeyError, ValueError):  # as in some virtual machines
            if size.with_name("type").read_text().strip() != "Instruction":
                level = int(size.with_name("level").read_text())
                sizes[level] = int(size.read_text().strip().removesuffix("K")) << 10 or sizes[level]
    return sizes[1], sizes[2]
