"""Holds the GPU for one call, and leaves the thread's CUDA context as it was, since that is PyTorch's device."""

from typing import Any

from .. import locking
from .driver import cuda, result_of


class InContext:
    def __init__(self, context: int) -> None:
        self._context, self._earlier = context, list[int | None]()

    def __enter__(self) -> None:
        locking.TINYGRAD.acquire()
        try:
            self._earlier.append(result_of(cuda.cuCtxGetCurrent))
            if self._earlier[-1] != self._context:
                cuda.cuCtxSetCurrent(self._context)
        except BaseException:
            locking.TINYGRAD.release()
            raise

    def __exit__(self, *_: Any) -> None:
        try:
            if (earlier := self._earlier.pop()) not in (None, self._context):
                cuda.cuCtxSetCurrent(earlier)
        finally:
            locking.TINYGRAD.release()
