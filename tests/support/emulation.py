"""Cross-builds for a GPU in this process, and calls the kernels as the build's verification runs them."""

import json
from unittest import mock

import numpy as np

from scons_tinygrad.backends.gpu import tile_search
from scons_tinygrad.runtime import variants
from scons_tinygrad.worker import verify

from . import fake_cuda


def drawn_tiles(seed, chosen=None):
    """Gives each kernel one of its candidates at random, and notes it in `chosen`."""
    random, chosen = np.random.default_rng(seed), {} if chosen is None else chosen

    def draw(name, candidates):
        # Staged tiles have six numbers, and are drawn more often, however few of the candidates they are.
        pool = [own for own in candidates if len(own) == 6] * (random.random() < 0.7) or candidates
        return chosen.setdefault(name, pool[random.integers(len(pool))])

    return mock.patch.object(tile_search, "as_tuned", lambda _: draw)


def emulated(builder, model, arch, profile="cross-cuda", **options):
    """Returns a model that can be called as a loaded one is."""
    found, padded = [], verify._padded

    def noting(job, manifest, engines):
        found.append(variants.model_of("emulated", manifest, engines))
        return padded(job, manifest, engines)

    with mock.patch.object(verify, "_padded", noting):
        builder.build(model, profile=f"{profile}:{arch}", **options)
    found[0].reset()
    return found[0]


def build_with_drawn_tiles(builder, project, model, seed):
    """Builds m_tinygrad.pkl for this machine's GPU or the fake one, from a tuning record of random tiles."""
    with drawn_tiles(seed, chosen := {}):
        builder.build(model, profile=f"cross-cuda:{fake_cuda.arch()}")
    entries = {name: {"tile": list(tile)} for name, tile in chosen.items()}
    project.declare("env.TinygradModel('m.onnx', profile='cuda')", m=model)
    record = {"format": 1, "artifacts": {"m_tinygrad.pkl": {f"CUDA:{fake_cuda.arch()}": entries}}}
    (project / "tuning.json").write_text(json.dumps(record))
    project.scons(env=fake_cuda.variables())
