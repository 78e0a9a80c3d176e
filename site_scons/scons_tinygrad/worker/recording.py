"""What a compile records of its Program: its statistics, and a manifest that is not yet verified."""

from collections.abc import Iterable

from .. import events
from ..cache.kernels import KernelCache
from ..errors import Error
from ..formats.artifact import Extras
from ..formats.manifest import KernelRecord, Manifest, Piece, Target
from ..job import Job
from ..program import Program
from . import source


def stats_of(program: Program, caches: Iterable[KernelCache], *, is_ours: bool) -> list[dict[str, int]]:
    """Returns each variant's, in which the memory is that of them all. The first one's are sent, too."""
    stats = [
        {
            "kernels": len(own.kernels),
            "c_kernels": len(own.kernels) if is_ours else 0,
            "image_reads": sum(launch.image_reads for launch in own.launches),
            "memory_bytes": sum(buffer.size for buffer in program.buffers),
            "flops": own.flops,
        }
        for own in program.variants
    ]
    hits, misses = map(sum, zip(*((cache.hits, cache.misses) for cache in caches)))
    events.send(kernel_hits=hits, kernel_misses=misses, stats=stats[0])
    return stats


def check_budget(job: Job, stats: dict[str, int]) -> None:
    if job.request.budget and job.tinygrad_setup and job.setup.extras is not Extras.ALL:
        events.send(
            note=f"{job.request.name}: its budget is not checked, since this tinygrad's kernels cannot be counted."
        )
    for name, limit in job.request.budget.items():
        if stats[name] > limit:
            raise Error(f"{name} is {stats[name]}, over its budget of {limit}. Shrink the model, or raise the budget.")


def manifest_of(
    job: Job, model: source.Description, program: Program, stats: dict[str, int], target: Target
) -> Manifest:
    """Its file is not yet written."""
    request, interface, setup = job.request, model.interface, job.tinygrad_setup
    return Manifest(
        kind=request.kind,
        name=request.name,
        key=job.key,
        profile="",
        flags=job.tools.flags,
        target=target,
        tinygrad=setup.tinygrad if setup else None,
        extras=setup.extras if setup else None,
        has_tinygrads_container=bool(setup and setup.container_writer),
        compiler=job.tools.compiler,
        inputs=interface.inputs,
        outputs=interface.outputs,
        file=Piece(job.output.name, 0, ""),
        source=job.source,
        checkpoint=model.properties.get("model_checkpoint"),
        slices={name: [part.start, part.stop, part.step] for name, part in model.slices.items()},
        state=dict(interface.state),
        warp=request.warp.record() if request.warp else None,
        stats=stats,
        kernels=tuple(
            KernelRecord(
                item.name, item.tuning_id, item.origins, item.flops, item.traffic, item.loop, bool(item.condition)
            )
            for item in program.kernels
        ),
        precision=request.precision,
        deadline=request.deadline,
        metadata=source.kept_properties(job, model.properties),
        chosen_outputs=request.outputs,
        constants=request.constants,
        capacity=request.capacity,
        pinned_shapes={name: list(shape) for name, shape in request.shapes.items() if name in request.constants},
        checks=interface.checks,
        layers=program.layers,
        role=request.role,
        variant=interface.variant,
    )
