"""From the source to a library's C and bytes. If this machine cannot run the library, also to a twin that it can."""

import gc
from dataclasses import replace

from ...compiler.ir.graph import Graph
from ...errors import Error
from ...formats import tuning
from ...formats.manifest import Device, Interface, Target
from ...host import cpu
from ...job import Job
from ...library import targets
from ...library.names import Names
from ...package import library, native
from ...package.library import Code
from ...program import Program
from .. import handover, recording, source
from ..compilers import FIRST_OPTIMISED_GPU, Compilers, generation_of
from .linker import OWN, TWIN, folder_of

Compiled = tuple[Program, Target, dict[str, Code]]


def run(job: Job) -> None:
    compilers = Compilers(job)
    with source.suggesting_cuts(job):
        graph, model = source.optimised(job)
        program, target, codes = (_for_a_cpu if compilers.device == Device.CPU else _for_a_gpu)(
            graph, model.interface, job, compilers
        )
    del graph  # the program has its own copy of most weights
    gc.collect()
    stats = recording.stats_of(program, [compilers.own_cache], is_ours=True)
    recording.check_budget(job, stats)
    target = replace(target, platform=compilers.profile.platform)
    manifest = recording.manifest_of(job, model, program, target, stats)
    folder, names = folder_of(job), Names(manifest.name, manifest.interface)
    folder.mkdir(exist_ok=True)
    library.write_weights(program, folder)
    for which, code in codes.items():
        (folder / which).write_bytes(code.data)
        text = library.source_of(program, names, names.seal(manifest.slices), job.output.name, target.arch, code, which)
        (folder / f"{which}.c").write_text(text, encoding="utf-8")
    manifest.write(job.output)
    job.output.touch()  # which tells the reference that the cores are free


def _for_a_cpu(graph: Graph, interface: Interface, job: Job, compilers: Compilers) -> Compiled:
    from ...backends import cpu as back_end

    program = back_end.compile_graph(graph, interface, compilers.machine)
    handover.give_cpu_kernels(job, (launch.name for launch in program.launches))
    sources, target = list(native.kernel_sources(program)), compilers.cpu_target()
    # What clang may use: a virtual machine can list more.
    features, platform = compilers.clang.machine.features, compilers.profile.platform
    codes = {OWN: library.for_a_cpu(program, compilers.clang.objects(sources), features, is_macos="macos" in platform)}
    if compilers.profile.cross and (platform != targets.this_platform() or not set(features) <= set(cpu.features())):
        codes[TWIN] = library.for_a_cpu(program, compilers.host_clang.objects(sources), (), is_macos=False)
    return program, target, codes


def _for_a_gpu(graph: Graph, interface: Interface, job: Job, compilers: Compilers) -> Compiled:
    from ...backends import gpu as cuda
    from ...backends.gpu import compilers as nvidia
    from ...runtime.cuda import driver
    from .. import tile_search

    profile, tools = compilers.profile, job.tools
    arch = profile.arch or driver.arch()
    if (generation := generation_of(arch)) < FIRST_OPTIMISED_GPU:
        raise Error(f"a library needs sm_{FIRST_OPTIMISED_GPU} or later, and this is for {arch}. Use TinygradModel.")
    gpu = tile_search.nvidia_gpu(profile, arch, tools.tuning.get(tuning.target_key(Device.CUDA, arch), {}))
    program, tool = cuda.compile_graph(graph, interface, gpu), nvidia.Compilers(tools.clang, gpu, compilers.workshop)
    ptx = tool.ptx(native.kernel_sources(program))
    machine_code = tool.machine_code(tools.ptxas, ptx.values()) if tools.ptxas else {}
    codes = {OWN: library.for_a_gpu(program, ptx, machine_code, generation, overlaps=gpu.overlaps)}
    if profile.cross:
        codes[TWIN] = library.for_an_emulator(program, nvidia.emulating_objects(ptx, gpu, compilers.host_clang))
    return program, Target(Device.CUDA, arch), codes
