"""SCons builders for tinygrad JIT pickles, and the loader for what they build."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if sys.version_info < (3, 10):  # noqa: UP036 - a bundle brings this package to any robot, whatever pip would allow
    raise ImportError(
        f"scons-tinygrad needs Python 3.10 or later, and this is {sys.version.split()[0]}. "
        "Link the model as a C library, which needs no Python, or install a newer Python beside this one."
    )

from .errors import Error, require_python_for_building
from .runtime import locking

if TYPE_CHECKING:
    import os

    from .runtime.model import Model

__all__ = ["Error", "exists", "generate", "load"]


def generate(env: Any, **variables: Any) -> None:
    """Add the builders to an SCons environment."""
    try:
        require_python_for_building()
    except Error as error:
        sys.exit(f"scons-tinygrad: {error}")
    from .tool import builders

    env.Replace(**variables)
    builders.add_to(env)


def exists(env: Any) -> bool:
    """The builders are always there: a missing tinygrad or compiler is reported by the target that needs it."""
    return True


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    allow_other_tinygrad: bool = False,
    part: str | None = None,
    seed: int = 0,
) -> Model:
    """Check an artifact's format, hashes, target and tinygrad, then load it.

    With `allow_other_tinygrad`, the artifact's test vectors stand in for the tinygrad check.
    `part`, "vision" or "policy", runs one half of an old thneed. As "1928x1208", it picks that
    camera's warp from a file that holds warps beside its model. As "see:2", it picks one entry
    at one of its listed sizes. `seed` is for the model's random operators.
    """
    with locking.LOADING:  # a fork in the middle of an import would leave the child waiting for it
        from .runtime import loader

    return loader.load(path, threads=threads, allow_other_tinygrad=allow_other_tinygrad, part=part, seed=seed)
