"""Importing this imports tinygrad's CPU device without the renderers that no profile of ours asks it for.

They take a quarter of all tinygrad's time to import. Whoever else wants them still gets the real ones.
"""

import importlib
import sys
import types

_UNUSED = {"tinygrad.renderer.nir": "LVPRenderer", "tinygrad.renderer.isa.x86": "X86Renderer"}


def _absent(*_: object) -> None:
    raise RuntimeError("this process has left that renderer out")


_stand_ins = [name for name in _UNUSED if name not in sys.modules]
try:
    for _name in _stand_ins:
        sys.modules[_name] = types.ModuleType(_name)
        setattr(sys.modules[_name], _UNUSED[_name], type(_UNUSED[_name], (), {"__init__": _absent}))
    importlib.import_module("tinygrad.runtime.ops_cpu")
finally:
    for _name in _stand_ins:
        del sys.modules[_name]
