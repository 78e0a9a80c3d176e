"""The TINYGRAD_ variables, read from the construction environment or else from the process's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..cache import folder as cache_folder
from ..errors import Error, whole_number

MAX_BYTES = 1 << 50
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Settings(NamedTuple):
    root: Path | None
    clang: str | None
    tuning: Path
    tune: int
    cache: Path | None
    cache_bytes: int
    memory_bytes: int | None
    lock_folder: Path
    remote: str | None
    remote_write: bool
    remote_seconds: int
    signing_key: Path | None
    trusted_key: Path | None
    dump: Path | None


def value_of(env: Any, name: str) -> Any:
    """An empty value counts as none, as `NAME= scons` is meant."""
    for source in (env, os.environ):
        if (value := source.get(name)) is not None and value != "":
            return value
    return None


def is_on(name: str, value: object) -> bool:
    text = "" if value is None else str(value).strip().lower()
    if text not in (*_TRUE, *_FALSE):
        raise Error(f"{name} is {value!r}. Give 1 or 0.")
    return text in _TRUE


def path_of(env: Any, value: Any) -> Path:
    """A node, or a path that may start with # or ~. It need not be a node's: SCons would claim the name."""
    if hasattr(value, "abspath"):
        return Path(value.srcnode().abspath)
    text = os.path.expanduser(os.fspath(value))
    start = env.Dir("#") if text.startswith("#") else env.Dir(".").srcnode()
    return Path(os.path.normpath(os.path.join(start.abspath, text[1:].lstrip("/") if text.startswith("#") else text)))


def read(env: Any) -> Settings:
    def path(name: str) -> Path | None:
        value = value_of(env, name)
        if value is None:
            return None
        # The process's variables mean the same in every SConscript.
        return (
            path_of(env, value)
            if env.get(name)
            else Path(env.fs.Top.abspath, os.path.expanduser(value.removeprefix("#")))
        )

    def number(name: str, default: int, lowest: int, highest: int) -> int:
        value = value_of(env, name)
        return default if value is None else whole_number(name, value, lowest, highest)

    def text(name: str) -> str | None:
        value = value_of(env, name)
        return None if value is None else str(value).strip()

    return Settings(
        root=path("TINYGRAD_ROOT"),
        clang=text("TINYGRAD_CC"),
        tuning=path("TINYGRAD_TUNING") or Path(env.fs.Top.abspath, "tuning.json"),
        tune=number("TINYGRAD_TUNE", 0, 0, 64),
        cache=path("TINYGRAD_CACHE") or cache_folder.user_cache_folder(),
        cache_bytes=number("TINYGRAD_CACHE_BYTES", cache_folder.DEFAULT_BYTES, 0, MAX_BYTES),
        memory_bytes=number("TINYGRAD_MEMORY_BYTES", 0, 1, MAX_BYTES) or None,
        lock_folder=path("TINYGRAD_LOCK_DIR") or Path("/tmp"),
        remote=text("TINYGRAD_REMOTE_CACHE"),
        remote_write=is_on("TINYGRAD_REMOTE_CACHE_WRITE", value_of(env, "TINYGRAD_REMOTE_CACHE_WRITE")),
        remote_seconds=number("TINYGRAD_REMOTE_CACHE_TIMEOUT", 10, 1, 3600),
        signing_key=path("TINYGRAD_SIGNING_KEY"),
        trusted_key=path("TINYGRAD_TRUSTED_KEY"),
        dump=path("TINYGRAD_DUMP"),
    )


def derived_profiles(env: Any) -> Mapping[str, Mapping[str, Any]]:
    derived = env.get("TINYGRAD_PROFILES", {})
    if not isinstance(derived, Mapping) or not all(isinstance(settings, Mapping) for settings in derived.values()):
        raise Error("TINYGRAD_PROFILES should map each name to a dict, such as {'orin': {'base': 'cross-cuda'}}.")
    return derived
