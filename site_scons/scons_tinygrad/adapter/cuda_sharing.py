"""Has tinygrad use an NVIDIA GPU beside us, PyTorch and CuPy. With an unknown tinygrad, it does nothing."""

import contextlib
import ctypes
import inspect
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def in_the_primary_context() -> Iterator[None]:
    """tinygrad would make a context of its own. PyTorch and CuPy use this one, and break if another is current."""
    with contextlib.ExitStack() as undoing:
        with contextlib.suppress(Exception):
            from tinygrad.runtime.support.c import DLL

            undoing.callback(setattr, DLL, "findlib", staticmethod(DLL.findlib))
            DLL.findlib = staticmethod(_finding_libcuda_as_the_system_does(DLL.findlib))
        with contextlib.suppress(Exception):
            from tinygrad.runtime.ops_cuda import cuda

            def share(context: Any, _flags: int, device: Any) -> int:
                return cuda.cuDevicePrimaryCtxRetain(context, device) or cuda.cuCtxSetCurrent(context._obj)

            undoing.callback(setattr, cuda, "cuCtxCreate_v2", cuda.cuCtxCreate_v2)
            cuda.cuCtxCreate_v2 = share
        yield


def _finding_libcuda_as_the_system_does(search: Any) -> Any:
    """tinygrad searches a few folders of its own. JetPack 7.2's containers keep the driver in none of them."""

    def find(name: str, *arguments: Any) -> str | None:
        if name == "cuda":
            with contextlib.suppress(OSError):
                return ctypes.CDLL("libcuda.so.1")._name
        return search(name, *arguments)

    return find


def uses_only_the_default_stream(device: Any) -> bool:
    """If so, its work and ours run in the order in which they were queued, and neither side need wait."""
    with contextlib.suppress(Exception):
        source = inspect.getsource(inspect.getmodule(type(device)) or type(device))
        return "cuLaunchKernel" in source and "cuStreamCreate" not in source
    return False
