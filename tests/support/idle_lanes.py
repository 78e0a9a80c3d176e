"""Importing this mends AMD's emulator, in this process.

It lets lanes that a branch has switched off read a block's memory, at whatever address their registers hold, and so
crashes. A GPU does not, and nor does the emulator for other memory.
"""

from test.mockgpu.amd import emu

_parse = emu.parse_pcode


class _Context(emu._Ctx):
    latest = None  # that of the instruction which is being translated

    def __init__(self, *arguments):
        super().__init__(*arguments)
        _Context.latest = self


def _parse_with_the_mask(code, variables=None):
    if variables and "_lds" in variables:
        variables = variables | {"_active": emu._lane_active(_Context.latest.rexec(), variables["laneId"])}
    return _parse(code, variables)


emu.parse_pcode, emu._Ctx = _parse_with_the_mask, _Context
