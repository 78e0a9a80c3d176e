"""Keeps the kernels that tinygrad compiles with LLVM for this arm64 machine to the features that its kernel reports.

LLVM would go by the core's name, as clang does: see `cpu.native_arm64_flags`.
"""

from ..host import cpu


def keep_to_reported_features() -> None:
    """Must run in each process before tinygrad makes its LLVM compiler, which asks these two functions."""
    if cpu.machine() != "arm64":
        return
    from tinygrad.runtime.autogen import llvm

    names = filter(None, (cpu.ARM_FEATURES[name].in_llvm for name in cpu.features()))
    listed = ",".join(f"+{name}" for name in names).encode()
    llvm.LLVMGetHostCPUName, llvm.LLVMGetHostCPUFeatures = lambda: b"generic", lambda: listed
