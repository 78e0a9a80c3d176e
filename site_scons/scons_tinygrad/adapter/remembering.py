"""Has tinygrad simplify each part of an address once. It otherwise does so again for every load that it unrolls."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tinygrad.uop import ops
from tinygrad.uop.symbolic import symbolic


@contextlib.contextmanager
def simplifications() -> Iterator[None]:
    """Inside, the rewrites by those rules alone share one table of results."""
    start, results = ops.RewriteContext.__init__, dict[ops.UOp, ops.UOp]()

    def start_with_results(rewrite: Any, *arguments: Any, **options: Any) -> None:
        start(rewrite, *arguments, **options)
        if rewrite.pm is symbolic and rewrite.bpm is None and rewrite.ctx is None:
            rewrite.replace = results

    ops.RewriteContext.__init__ = start_with_results
    try:
        yield
    finally:
        ops.RewriteContext.__init__ = start
