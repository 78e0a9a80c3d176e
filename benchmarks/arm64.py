"""What share of an Arm core's peak the inner loops of our products reach in llvm-mca, which knows of no cache."""

import re
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import onnx

from scons_tinygrad.backends import cpu as back_end
from scons_tinygrad.backends.cpu.clang import Clang
from scons_tinygrad.compiler import interface, pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.host import cores, toolchain

from . import networks
from .harness import SHAPES, table

MODELS = ("yolox_nano", "resnet50", "mobilenet_v3", "vit_small", "minilm", "yolox_nano_qdq", "resnet18_qdq")
# Each core has the name of its model in llvm-mca, and the networks to try.
# The Neoverse N2 has i8mm, with which YOLOX's shallowest products are unrolled and leave no loop to time.
# LLVM times an A76 as an A57, which has half its arithmetic. The Neoverse N1 is the A76's core, and has a model.
CORES = {"cortex-a76": ("neoverse-n1", MODELS), "neoverse-n2": ("neoverse-n2", ("resnet18_qdq",))}
# llvm-mca 14 takes the N1 too, and gives half the share, so the version is fixed.
MCA = ("llvm-mca-19", "-mtriple=aarch64", "-mattr=+all", "-iterations=100")
PRODUCTS_A_CYCLE = 2
PRODUCT = re.compile(r"^\t(fmla|sdot|smmla)\t", re.MULTILINE)
INNERMOST_LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:[\t ].*\n|//.*\n)*?\t[\w.]+\t.*\1\n)", re.MULTILINE)
SPILL = re.compile(r"Folded (?:Spill|Reload)|-byte (?:Spill|Reload)")


def output_of(command, text):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def analysed(clang, timed_as, source):
    """Of the loop with the most products: its share of the peak, and whether it spills. None if it has no such loop."""
    assembly = output_of([*clang.command, *clang.flags(), "-S", "-fverbose-asm", "-", "-o", "-"], source)
    loop = max(
        (found[0] for found in INNERMOST_LOOP.finditer(assembly)), key=lambda own: len(PRODUCT.findall(own)), default=""
    )
    if not (products := len(PRODUCT.findall(loop))):
        return None
    report = output_of([*MCA, f"-mcpu={timed_as}"], loop)
    cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / 100
    return products / PRODUCTS_A_CYCLE / cycles, bool(SPILL.search(loop))


def work_by_source(clang, name, work):
    imported = onnx_model.load(onnx.load(networks.file_of(name, work)), None, SHAPES.get(name, {}))
    graph, found = pipeline.optimised(imported.graph, Halves.NOWHERE), Counter()
    for launch in back_end.compile_graph(graph, interface.of_model(imported, {}, "CPU"), clang.machine).launches:
        if launch.source and any(sign in launch.source for sign in ("for (long strip", "add_tile")):
            found[launch.source] += launch.flops
    return found


def run(work):
    if not shutil.which(MCA[0]):
        raise SystemExit(f"arm64: {MCA[0]} is not on PATH. Run `apt install llvm-19`.")
    for core, (timed_as, names) in CORES.items():
        measure(core, timed_as, names, work)


def measure(core, timed_as, names, work):
    clang, rows = Clang(toolchain.find_clang(None), f"arm64,{core}", None), []
    for name in names:
        flops = work_by_source(clang, name, work)
        with ThreadPoolExecutor(cores.count()) as pool:
            results = pool.map(partial(analysed, clang, timed_as), flops)
            loops = {source: found for source, found in zip(flops, results) if found}
        total = sum(flops[source] for source in loops)
        share = total / sum(flops[source] / own for source, (own, _) in loops.items())
        rows.append([name, len(loops), sum(spills for _, spills in loops.values()), f"{share:.0%}"])
    table(core, ["Model", "Loops", "That spill", "Share of the peak, by work"], rows)
