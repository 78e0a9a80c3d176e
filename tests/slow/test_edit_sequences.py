"""Random edits and damage, with builds between them."""

import random
import shutil
import sys

import pytest

from support import graphs
from support.project import flip_byte


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_edits_ends_like_a_clean_build(project, seed):
    choose = random.Random(seed)
    settings = {"weights": 0, "width": 16, "chunk": 4000, "style": "parts", "size": 8}
    options = {
        "weights": (0, 1),
        "width": (16, 24),
        "chunk": (4000, 9000),
        "style": ("parts", "chunkmanifest"),
        "size": (8, 12),
    }

    def declare(target, cache):
        body = "env.TinygradModel('m.onnx', chunk_bytes={chunk}, chunk_style='{style}')\nenv.OnnxMetadata('m.onnx')\n"
        body += "env.LumaWarp('w.pkl', camera=(64, 48), size=({size}, 8))\n"
        return target.declare(cache + body.format(**settings), m=graphs.dense(settings["weights"], settings["width"]))

    declare(project, "CacheDir('cache')\n").scons("-j2")
    for _ in range(10):
        action = choose.choice([*options, "damage", "damage", "delete", "forget"])
        files = sorted(
            path
            for path in project.path.rglob("*")
            if path.is_file()
            and path.stat().st_size > 20
            and path.name not in ("SConstruct", "m.onnx", "config", ".sconsign.dblite")
        )
        if action in options:
            settings[action] = choose.choice([value for value in options[action] if value != settings[action]])
        elif action == "forget":
            shutil.rmtree(project / "build", ignore_errors=True)
        else:
            for path in choose.sample(files, 3):
                flip_byte(path, choose.randrange(path.stat().st_size)) if action == "damage" else path.unlink()
        if choose.random() < 0.7:
            declare(project, "CacheDir('cache')\n").scons("-j2")
    declare(project, "CacheDir('cache')\n").scons("-j2")
    clean = declare(project.sibling("clean"), "")
    clean.run(sys.executable, "-m", "SCons", "-j2")
    assert project.artifacts() == clean.artifacts()
