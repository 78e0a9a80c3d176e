"""Several kernels share one run of clang. Which ones do depends on the cache and the cores, so it must not show."""

import contextlib

import pytest

from scons_tinygrad.backends.compiling import Workshop
from scons_tinygrad.backends.cpu.clang import Clang
from scons_tinygrad.backends.gpu.compilers import Compilers
from scons_tinygrad.backends.gpu.gpu import Gpu
from scons_tinygrad.backends.gpu.kernel import PRELUDE_GOES_HERE
from scons_tinygrad.cache.kernels import KernelCache
from scons_tinygrad.host import toolchain

CLANG = toolchain.find_clang(None)
BODY = "for (int i = 0; i < count[0]; i++) out[i] = out[i] * {0}.5f + {0};"


def workshop(spare_cores):
    return Workshop(KernelCache(None, ""), lambda _: contextlib.nullcontext(spare_cores), lambda *_: None)


def for_a_cpu(arch):
    sources = [f"void kernel(float *out, int *count) {{ {BODY.format(number)} }}" for number in range(7)]
    return sources, lambda some, spare_cores: Clang(CLANG, arch, workshop(spare_cores)).compile_all(some)


def for_a_gpu():
    start = f"#define THREADS 32\n{PRELUDE_GOES_HERE}KERNEL(kernel, float *out, int *count)"
    sources = [f"{start} {{ {BODY.format(number)} }}" for number in range(7)]
    return sources, lambda some, spare_cores: Compilers(CLANG, Gpu(87, 16), workshop(spare_cores)).ptx(some)


@pytest.mark.parametrize(
    ("sources", "compiled"), [for_a_cpu("x86_64,haswell"), for_a_cpu("arm64,generic"), for_a_gpu()]
)
def test_a_kernel_is_the_same_alone_and_among_others(sources, compiled):
    alone = {source: compiled([source], 0)[source] for source in sources}
    assert len(set(alone.values())) == len(sources)
    assert compiled(sources, 0) == alone
    assert compiled(sources[::-1], 1) == alone
