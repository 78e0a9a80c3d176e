"""Lists the files of a folder that is given as `inputs`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import Error
from .files import sha256_json

MAX_FILES = 10_000
PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_ENDINGS)


def names_in(folder: Path) -> list[str]:
    """Returns the frames' paths within it, in the order of their names, where frame9 comes before frame10."""
    names, seen = list[str](), set[str]()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # links may lead in a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        frames = (name for name in files if name[0] != "." and (name.lower().endswith(".npz") or is_picture(name)))
        names += (Path(parent, name).relative_to(folder).as_posix() for name in frames)
        if len(names) > MAX_FILES:
            raise Error(f"{folder}: it holds over {MAX_FILES:,} frames. Give a folder with a few hundred of them.")
    if not names:
        raise Error(f"{folder}: it holds no .npz file and no picture, such as a .png. Put the frames there.")
    if len(set(map(is_picture, names))) > 1:
        raise Error(f"{folder}: it holds both .npz files and pictures. Keep one kind there.")
    for name in (name for name in names if not (folder / name).is_file()):
        raise Error(f"{folder / name}: a link to a file that is missing. Mend it, or delete it.")
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), name), name))


def digest_of(hashes: Mapping[str, str]) -> str:
    """Returns what stands for the folder in a signature, from its files' names and hashes in their order."""
    return sha256_json(list(hashes.items()))
