"""Builds without SCons: a model goes in, and through the worker's real phases, and a verified artifact comes out."""

import contextlib
import copy
import dataclasses
import io
import os
import shutil
from unittest import mock

import pytest
import SCons.Node.FS

from scons_tinygrad import Error, cli, profiles
from scons_tinygrad.compiler.frontend import onnx_source
from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.formats import verdict
from scons_tinygrad.formats.artifact import Kind, manifest_path
from scons_tinygrad.job import Evidence, Job
from scons_tinygrad.library import targets
from scons_tinygrad.request import Request
from scons_tinygrad.tool import arguments, process, recipe, settings
from scons_tinygrad.tool.project import Project
from scons_tinygrad.worker import phases
from scons_tinygrad.worker.board import Board
from scons_tinygrad.worker.phases import Status

from . import faults
from .project import Folder

_CHECKERS = {
    "shapes": arguments.shapes,
    "state": arguments.state,
    "tolerance": arguments.tolerances,
    "budget": arguments.budget,
    "precision": arguments.precision,
    "weights": arguments.weights,
    "max_error": arguments.max_error,
    "outputs": arguments.outputs,
    "constants": arguments.constants,
    "capacity": arguments.capacity,
    "images": arguments.images,
}


class _Variables(dict):
    """As much of a construction environment as the settings need."""

    def __init__(self, top):
        self.fs = SCons.Node.FS.FS(str(top))


class Builder(Folder):
    """Our own kernels are built in this process. tinygrad's get a worker, as it reads its flags once in a process."""

    def build(self, model=None, name="m", *, profile="cpu", optimize=True, is_library=False, **options):
        """Returns the loaded artifact, or None for a cross-build, and raises Error where a build fails.

        With no model, it builds the one saved last. `profile` is a name, or the settings of a derived profile.
        The options are `TinygradModel`'s arguments, `env` for variables, and a `mutant` that the compiler gets in
        the model's place.
        """
        if model is not None:
            self.save(name, model)
        env, mutant = options.pop("env", {}), options.pop("mutant", None)
        checkers = _CHECKERS | dict.fromkeys(("inputs", "known_good"), self.path.joinpath)
        checked = {key: checkers[key](value) for key, value in options.items()}
        checked["size_lists"] = arguments.size_lists(options.get("shapes"))
        checked["size_ranges"] = arguments.size_ranges(options.get("shapes"))
        kind, target = (Kind.LIBRARY, f"lib{name}.so") if is_library else (Kind.MODEL, f"{name}_tinygrad.pkl")
        return self._make(Request(kind, target, self / f"{name}.onnx", **checked), profile, optimize, env, mutant)

    def refusal(self, *positional, **options):
        with pytest.raises(Error) as refusal:
            self.build(*positional, **options)
        return str(refusal.value)

    def _make(self, request, profile, optimize, env, mutant):
        chosen = profiles.resolve(profile, {}) if isinstance(profile, str) else profiles.resolve("p", {"p": profile})
        chosen = chosen if optimize else dataclasses.replace(chosen, optimize=False)
        chosen = targets.for_a_library(chosen) if request.kind is Kind.LIBRARY else chosen
        project = Project(self.path, writes=False, cleans=False, silent=True, is_interactive=False)
        shutil.rmtree(scratch := self / "scratch", ignore_errors=True)
        scratch.mkdir()
        with mock.patch.dict(os.environ, {name: str(value) for name, value in env.items()}):
            found = settings.read(_Variables(self.path))
            made = recipe.make(project, request, chosen, found)
            output = scratch / request.name
            job = Job(request, made.shared_key, made.sources, output, found.lock_folder, made.setup)
            job = dataclasses.replace(job, evidence=Evidence(self / "failure", "failure"))
            if job.tinygrad_setup:
                os.environ.update(faults.miscompiled_as(self, mutant) if mutant else {})
                process.run(project, job, self / "log.txt", [], lambda _: None)
            else:
                parse = (lambda _: copy.deepcopy(mutant)) if mutant else onnx_source.parse
                with mock.patch.object(onnx_source, "parse", parse):
                    _run_here(job)
        for path in (output, manifest_path(output)):
            path.replace(self / path.name)
        return None if chosen.cross else self.load(request.name)

    def warnings(self, name="m_tinygrad.pkl"):
        """What scons would say of its verification."""
        return "\n".join(verdict.warnings(manifests.read(self / name).verification))

    def command(self, *words, status=0):
        """Runs `scons-tinygrad` in this process."""
        output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        with (
            contextlib.chdir(self.path),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
            mock.patch.dict(os.environ),
        ):
            found = cli.main([str(word) for word in words])
        text = output.buffer.getvalue().decode()
        assert found == status, text
        return text


def _run_here(job):
    board = Board()
    for phase in phases.of(job):
        status, message = phases.run(phase, job, board)
        if status is Status.WINOGRAD_FAILED:
            return _run_here(job.without_winograd())
        assert status is not Status.UNFORESEEN, message
        if status is not Status.DONE:
            raise Error(message)
