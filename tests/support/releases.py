"""Earlier releases, installed from this repository's history."""

import subprocess
import sys

from . import needs

RELEASES = [
    "d54601a",
    "8ce159c",
]
# Every process of a build notes each file of this package that it runs.
_WITNESS = """
import os, sys
def note(event, arguments):
    if event == "exec" and "/scons_tinygrad/" in (file := getattr(arguments[0], "co_filename", "")):
        with open({log!r}, "a") as log:
            print(file, file=log)
sys.addaudithook(note)
"""


class Release:
    def __init__(self, commit, folder):
        self.site, self.log, source = folder / "site", folder / "ran", folder / "source"
        archive = subprocess.run([needs.program("git"), "archive", commit], cwd=needs.ROOT, capture_output=True)
        needs.provided(archive.returncode == 0, "the full git history")
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", self.site]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
        (self.site / "sitecustomize.py").write_text(_WITNESS.format(log=str(self.log)))

    def scons(self, project, *arguments, env=None):
        return self._alone(project.scons, arguments, env, "worker/__main__.py")

    def command(self, project, *arguments):
        return self._alone(project.command, arguments, None, "cli/__init__.py")

    def _alone(self, run, arguments, env, witness):
        """Today's package is installed too, and none of it may run."""
        self.log.write_text("")
        result = run(*arguments, env={"PYTHONPATH": self.site, **(env or {})})
        files = set(self.log.read_text().splitlines())
        assert str(self.site / "scons_tinygrad" / witness) in files
        assert [file for file in files if not file.startswith(str(self.site))] == []
        return result
