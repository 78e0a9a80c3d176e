"""The `scons-tinygrad` command."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import Error, print_any_name
from ..host import toolchain
from . import build_flags


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scons-tinygrad", description="Build, inspect, check and time artifacts.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, *paths: str, runs: bool = False, times: bool = False
    ) -> argparse.ArgumentParser:
        found = commands.add_parser(name, help=summary, description=summary)
        for path in paths:
            found.add_argument(path, type=Path)
        found.add_argument("--json", action="store_true", help="print JSON")
        if runs:
            found.add_argument("--threads", help="for a CPU artifact")
            found.add_argument(
                "--allow-other-tinygrad", action="store_true", help="trust the test vectors instead of the fingerprint"
            )
            found.add_argument(
                "--part",
                help="an entry and its listed sizes, such as see, 2x128 or see:2; vision or policy, of an old thneed; "
                "or a camera, such as 1928x1208, for its warp",
            )
        if times:
            found.add_argument("--runs", default="20", help="how many calls to time (default: 20)")
        return found

    summary = "Build a pickle or a library from an ONNX model, with no build file."
    build = commands.add_parser("build", help=summary, description=f"{summary} The flags are the builders' arguments.")
    build.add_argument("model", nargs="?", help="an ONNX file, unless --entries names several")
    build.add_argument("-o", "--output", metavar="TARGET", help="default: beside the model, and named after it")
    build.add_argument("--library", action="store_true", help="build a static C library and its header")
    build.add_argument("--shared", action="store_true", help="build a shared C library and its header")
    build.add_argument("--cache-dir", metavar="FOLDER", help="share finished artifacts through this SCons CacheDir")
    build_flags.add_to(build)
    command("cmake-dir", "Print the folder to give CMake as SconsTinygrad_DIR.")
    step = commands.add_parser("cmake-step")  # with no help, it is not listed
    for name, kind in (("name", str), ("source_folder", Path), ("folder", Path)):
        step.add_argument(name, type=kind)
    step.add_argument("words", nargs="*")
    step.add_argument("--cross", action="store_true")
    for name in ("--system", "--processor", "--flags"):
        step.add_argument(name, default="")
    parser.set_defaults(json=False)
    command("inspect", "Show provenance, inputs, outputs, slices and sizes, without unpickling.", "artifact")
    verify = command(
        "verify",
        "Check the integrity, staleness, test vectors and deadline of an artifact, or a folder of them.",
        "artifact",
        runs=True,
    )
    verify.add_argument("--onnx", type=Path, help="also check it against this model, as a build does")
    verify.add_argument("--record", action="store_true", help="note in the manifest that this target passed")
    bench = command("bench", "Time loading and calls.", "artifact", runs=True)
    bench.add_argument("--runs", help="how many calls to time (default: 1,000, or as many as ten seconds allow)")
    bench.add_argument("--rate", type=float, metavar="HZ", help="call it this often, and idle between the calls")
    bench.add_argument("--p99-ms", type=float, help="fail if the 99th percentile is longer")
    bench.add_argument("--max-ms", type=float, help="fail if the median call takes longer")
    profile = command("profile", "Time each kernel.", "artifact", runs=True, times=True)
    profile.add_argument("--trace", type=Path, help="write a trace that Perfetto opens")
    layers = command("layers", "List each layer's error and range, and what overflows fp16.", "artifact", runs=True)
    layers.add_argument("--onnx", type=Path, required=True, help="the model that it was built from")
    layers.add_argument("--inputs", type=Path, help="real inputs as .npz, or a folder (default: seeded ones)")
    diff = command(
        "diff", "Compare two artifacts' provenance, outputs and speed.", "artifact", "other", runs=True, times=True
    )
    diff.add_argument("--inputs", type=Path, help="real inputs as .npz, or a folder (default: seeded ones)")
    known_good = command(
        "known-good", "Save or update an artifact's outputs, for later builds to match.", "artifact", "file", runs=True
    )
    known_good.add_argument(
        "--inputs", type=Path, help="real inputs as .npz, or a folder (default: those in the file, else seeded ones)"
    )
    workgroups = command(
        "workgroups", "Time Adreno workgroup sizes on the target, and record the best.", "artifact", runs=True
    )
    workgroups.add_argument("--record", type=Path, default=Path("tuning.json"), help="default: tuning.json")
    install = command("install", "Unpack a bundle, and switch FOLDER/current to it in one step.", "bundle", "folder")
    install.add_argument(
        "--trusted-key", type=Path, help="refuse a bundle that this key did not sign (default: $TINYGRAD_TRUSTED_KEY)"
    )
    cache = command("cache", "Show the local caches' hits, misses and sizes.")
    cache.add_argument("--cache-dir", type=Path, help="SCons's CacheDir, to include it")
    cache.add_argument("--prune", metavar="SIZE", help="shrink each cache to this size, such as 500M")
    doctor = command("doctor", "Show what is installed, which profiles can run, and what the rest need.")
    doctor.add_argument("--tinygrad", type=Path, metavar="PATH", help="also try tiny builds with this checkout")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Each command is a module with `run`, which returns data, and `show`, which prints it for people."""
    options = _parser().parse_args(arguments)
    print_any_name()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # `profile` measures one core with it
    toolchain.import_from_checkout(Path.cwd())
    try:
        _refuse_models(options)
        module = importlib.import_module(f".{options.command.replace('-', '_')}", __name__)
        result = module.run(options)
        _print(_show_json if options.json else module.show, result)
    except (Error, OSError) as error:
        cause = (
            error
            if isinstance(error, Error)
            else f"{error.filename or 'output'}: {error.strerror}. Check the path, and the free space."
        )
        print(f"scons-tinygrad: {cause}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        remedy = "For this, install all of scons-tinygrad with its dependencies, on Python 3.11 or later."
        print(f"scons-tinygrad: {options.command}: the module {error.name} is missing. {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for failure in result.get("failures", ()):
        print(f"scons-tinygrad: {failure}", file=sys.stderr)
    return 1 if result.get("failures") else 0


def _refuse_models(options: argparse.Namespace) -> None:
    """The model lies beside its artifact and starts with the same name, so it is easily given in its place."""
    for path in filter(None, (getattr(options, name, None) for name in ("artifact", "other"))):
        if path.suffix == ".onnx" and not path.is_dir():
            raise Error(
                f"{path} is a model, and `{options.command}` takes what was built from one. "
                f"Run `scons-tinygrad build`, and name the result, such as {path.stem}_tinygrad.pkl."
            )


def _show_json(result: object) -> None:
    print(json.dumps(result, indent=1))


def _print(show: Callable[[object], None], result: object) -> None:
    """A reader such as `head` may leave early, which is no failure."""
    try:
        show(result)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again as it exits
        if not isinstance(error, BrokenPipeError):
            raise
