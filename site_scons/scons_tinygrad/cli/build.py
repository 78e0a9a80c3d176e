"""`build`: runs SCons in this process, with a build file of one call."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import generate
from ..errors import Error, require_python_for_building
from ..formats import onnx_file
from ..library import names
from . import build_flags

DERIVED_PROFILE = "custom"


class Order(NamedTuple):
    is_library: bool
    target: Path | None
    model: Path | None
    keywords: dict[str, Any]
    cache_folder: Path | None = None


# SCons reads a file, and can be handed no object.
_order: Order
_built: list[Path] = []


def run(options: argparse.Namespace) -> dict[str, list[str]]:
    here, is_library = Path.cwd(), options.library or options.shared
    given = {name: texts for name in build_flags.FLAGS if (texts := getattr(options, name))}
    for name in given.keys() & (build_flags.OF_PICKLES if is_library else build_flags.OF_LIBRARIES):
        remedy = "is for pickles. Leave it out" if is_library else "is for libraries. Add --library"
        raise Error(f"{build_flags.flag_of(name)} {remedy}.")
    if "entries" in given and (options.model or not options.output):
        raise Error("--entries names the models. Give no other model, and name the artifact with -o.")
    if not (options.model or "entries" in given):
        raise Error("no model was given. Name an ONNX file.")
    if options.output and (options.output.endswith("/") or Path(options.output).is_dir()):
        raise Error(f"{options.output} is a folder. Give -o the name of the artifact itself.")
    if options.output and not is_library and options.output.endswith(names.SUFFIXES):
        raise Error(f"{options.output} is a library's name. Add --library, or --shared for a shared one.")
    if options.output and is_library and options.output.endswith((".pkl", ".h")):
        raise Error(f"{options.output} is not a library's name. Give -o a name such as x, for libx and x.h.")
    keywords = build_flags.keywords_of(given, here) | ({"shared": True} if options.shared else {})
    target, model, cache = (
        build_flags.path_in(here, text) if text else None for text in (options.output, options.model, options.cache_dir)
    )
    built = with_scons(Order(is_library, target, model, keywords, cache), here)
    return {"built": [str(path.relative_to(here) if path.is_relative_to(here) else path) for path in built]}


def with_scons(order: Order, top: Path) -> Sequence[Path]:
    """Returns the artifact, and a library's header. SCons can run only once in a process."""
    global _order
    require_python_for_building()
    import SCons.Script

    for model in (order.model,) if order.model else order.keywords["entries"].values():
        if model.is_dir():
            raise Error(f"{model} is a folder. Name the ONNX file itself.")
        if not onnx_file.exists(model):
            raise Error(f"{model}: no such file. Check the path.")
    _order = order
    build_file = Path(__file__).with_name("build_file.py")
    # Not "-C", which prints two lines even with -Q.
    with contextlib.chdir(top):
        sys.argv = ["scons", "-Q", "--no-site-dir", "-f", str(build_file)]
        try:
            SCons.Script.main()
        except SystemExit as ending:
            if ending.code:
                sys.exit(1)  # SCons has said why
    return _built


def declare() -> None:
    """This is the body of the build file."""
    import SCons.Errors
    import SCons.Script

    SCons.Script.DefaultEnvironment(tools=[])
    env = SCons.Script.Environment(tools=[generate])
    env.fs.chdir(env.fs.Top, change_os_dir=True)
    (state := Path(env.fs.Top.abspath, "build/tinygrad")).mkdir(parents=True, exist_ok=True)
    env.SConsignFile(str(state / "command").replace("$", "$$"))  # so that it leaves a project's own alone
    if _order.cache_folder:
        env.CacheDir(str(_order.cache_folder).replace("$", "$$"))
    keywords = dict(_order.keywords)
    if isinstance(keywords.get("profile"), dict):
        keywords |= {"TINYGRAD_PROFILES": {DERIVED_PROFILE: keywords["profile"]}, "profile": DERIVED_PROFILE}
    builder = env.ModelLibrary if _order.is_library else env.TinygradModel
    try:
        nodes = builder(*filter(None, (_order.target, _order.model)), **keywords)
    except SCons.Errors.UserError as error:
        print(f"scons-tinygrad: {error.args[0].partition('): ')[2]}", file=sys.stderr)  # without the call's place
        sys.exit(1)
    task = nodes[0].attributes.tinygrad_task
    _built.extend([task.artifact, *(Path(node.abspath) for node in nodes[1:] if _order.is_library)])
    env.Default(env.Alias("the artifact", [nodes, *["install"] * ("install" in keywords)]))


def show(result: dict[str, list[str]]) -> None:
    print(f"Ready: {', '.join(result['built'])}")
