"""Tries a device in a process of its own: a broken driver can crash or hang, and a failed try keeps its locks."""

import subprocess
import sys
from collections.abc import Mapping

from ..errors import Error

_SECONDS = 60


def generation(device: str, environment: Mapping[str, str]) -> str:
    """`environment` holds tinygrad's flags, and finds tinygrad and this package."""
    command = [sys.executable, "-P", "-m", f"{__name__.partition('.')[0]}.runtime.tinygrad_devices", device]
    try:
        result = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Error(f"the {device} device does not answer") from None
    if result.returncode:
        raise Error(result.stderr.splitlines()[-1] if result.stderr else "its driver crashed")
    return result.stdout.strip()
