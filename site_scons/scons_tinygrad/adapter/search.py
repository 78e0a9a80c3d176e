"""tinygrad's BEAM search, spent on the kernels that take the time."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tinygrad import Context, codegen
from tinygrad.engine import realize
from tinygrad.renderer.cstyle import CUDARenderer

from .launches import Launch
from .lowering import Lowering

SMALLEST_SHARE = 0.005  # of the model's time


class _CubinRenderer(CUDARenderer):
    """The driver would compile each candidate's PTX in this process, one at a time. Helpers can do that at once."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.compiler.ptx = False


def best_options(
    lowering: Lowering, launches: Sequence[Launch], width: int, processes: int
) -> Iterator[tuple[str, dict[str, Any], Launch]]:
    """Yields each kernel's record and launch, the slowest first. One keeps its options unless it gets faster."""
    uses = defaultdict(list)
    for launch in launches:
        if launch.program is not None and (name := lowering.id_of(launch.program)):
            uses[name].append(launch)
    seconds = {name: found[0].least_seconds() for name, found in uses.items()}
    costs = {name: seconds[name] * len(found) for name, found in uses.items()}
    with Context(PARALLEL=processes if processes > 1 else 0):
        for name in sorted(costs, key=lambda name: -costs[name]):
            if lowering.tuning.get(name, {}).get("beam", 0) >= width:
                continue
            entry: dict[str, Any] = {"beam": width}
            fastest = uses[name][0]
            if costs[name] >= SMALLEST_SHARE * sum(costs.values()):
                ast, renderer = lowering.originals[name]
                renderer = _CubinRenderer(renderer.target) if type(renderer) is CUDARenderer else renderer
                program = codegen.do_to_program(ast.replace(arg=dataclasses.replace(ast.arg, beam=width)), renderer)
                sizes = {"global_size": program.arg.global_size, "local_size": program.arg.local_size}
                runtime = partial(realize.get_runtime, fastest.buffers[0].device, program)
                searched = dataclasses.replace(fastest, program=program, runtime=runtime, **sizes)
                if searched.least_seconds() < seconds[name]:
                    fastest = searched
                    entry["opts"] = [
                        [option.op.name, option.axis, option.arg] for option in program.src[0].arg.applied_opts
                    ]
            yield name, entry, fastest
        getattr(realize, "terminate_worker_pool", lambda: None)()
