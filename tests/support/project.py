"""A small real project on disk, driven by real scons."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import onnx

import scons_tinygrad
from scons_tinygrad.host import toolchain

from .needs import ROOT

HEADER = """
import scons_tinygrad
DefaultEnvironment(tools=[])
env = Environment(tools=[scons_tinygrad.generate], TINYGRAD_PROFILE=ARGUMENTS.get("profile", "cpu"))
"""
PROGRESS = re.compile(r"^  .*, \d+ s\n", re.MULTILINE)


@dataclass
class Result:
    status: int
    output: str
    progress: list[str]  # kept out of the output, as their number depends on the machine's speed

    def lines(self, verb):
        return re.findall(rf"^{verb} (.*)$", self.output, re.MULTILINE)

    @property
    def compiles(self):
        return self.lines("compile")


class Folder:
    """Holds models, and what is built from them. Each subclass has its own way to run a `command`."""

    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True)

    def __truediv__(self, name):
        return self.path / name

    def save(self, name, model):
        path = self / f"{name}.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model, path) if isinstance(model, Path) else onnx.save(model, path)

    def hook(self, code):
        """Variables that make every Python process of a build run `code` as it starts."""
        (self / "hooks").mkdir(exist_ok=True)
        (self / "hooks/sitecustomize.py").write_text(textwrap.dedent(code))
        return {"PYTHONPATH": str(self / "hooks")}

    def load(self, name="m", **options):
        return scons_tinygrad.load(self / (name if "." in name[-8:] else f"{name}_tinygrad.pkl"), **options)

    def manifest(self, name="m_tinygrad.pkl"):
        return json.loads((self / f"{name}.json").read_text())

    def command_json(self, *arguments):
        return json.loads(self.command(*arguments, "--json"))


class Project(Folder):
    def declare(self, body, **models):
        (self / "SConstruct").write_text(HEADER + textwrap.dedent(body), encoding="utf-8")
        for name, model in models.items():
            self.save(name, model)
        return self

    def sibling(self, name):
        """Another checkout of the same sources."""
        other = Project(self.path.with_name(name))
        for path in (self / "SConstruct", *self.path.glob("*.onnx")):
            shutil.copyfile(path, other / path.name)
        return other

    def copy_monorepo(self):
        for name in ("SConstruct", "SConscript"):
            shutil.copyfile(ROOT / name, self / name)
        for name in ("site_scons", "modeld"):
            shutil.copytree(ROOT / name, self / name, ignore=shutil.ignore_patterns("*.egg-info"))
        (self / "models").mkdir()
        for path in (ROOT / "models").glob("*.py"):
            shutil.copy(path, self / "models")

    def copy_tinygrad(self):
        shutil.copytree(toolchain.package_folder("tinygrad"), self / "tinygrad_repo/tinygrad")
        return self / "tinygrad_repo/tinygrad"

    def start(self, *command, env=None, **options):
        variables = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        command = [str(word) for word in command]
        return subprocess.Popen(
            command,
            cwd=self.path,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run(self, *command, env=None, status=0, **options):
        with self.start(*command, env=env, **options) as process:
            try:
                output = process.communicate(timeout=400)[0]
            finally:
                process.kill()
        assert process.returncode == status, output
        assert "Traceback" not in output, output
        return Result(process.returncode, PROGRESS.sub("", output), PROGRESS.findall(output))

    def start_scons(self, *arguments, **options):
        return self.start(sys.executable, "-m", "SCons", "-Q", *arguments, **options)

    def scons(self, *arguments, **options):
        return self.run(sys.executable, "-m", "SCons", "-Q", *arguments, **options)

    def refusal(self, *arguments, **options):
        return self.scons(*arguments, status=2, **options).output

    def python(self, code, *arguments, **options):
        return self.run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options).output

    def command(self, *arguments, **options):
        return self.run(sys.executable, "-m", "scons_tinygrad.cli", *arguments, **options).output

    def event(self, name="m_tinygrad.pkl"):
        return json.loads((self / f"build/tinygrad/{name}/compile.json").read_text())["event"]

    def artifacts(self, folder="."):
        return {
            path.name: path.read_bytes()
            for path in (self / folder).iterdir()
            if re.match(r"[^.].*\.(pkl|thneed)", path.name)
        }


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def flip_byte(path, position=-20):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
