"""Reading a source as it was when its hash went into a job's key.

Hashing the file again afterwards is not enough: it may have been replaced and put back in between.
"""

import hashlib
from pathlib import Path

from ..errors import Error


def checked(path: Path, data: bytes, sha256: str | None) -> bytes:
    if sha256 is not None and hashlib.sha256(data).hexdigest() != sha256:
        raise changed(path)
    return data


def changed(path: Path) -> Error:
    return Error(f"{path} changed during the compile. Run scons again.")
