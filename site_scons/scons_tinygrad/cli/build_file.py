"""The build file that SCons reads for the `build` command."""

from scons_tinygrad.cli import build

build.declare()
