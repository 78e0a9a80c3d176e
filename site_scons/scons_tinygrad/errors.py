"""The one exception that users see, and what its messages share."""

import io
import sys
from collections.abc import Iterable


class Error(Exception):
    """A fault that the user can mend. The message gives the file, the cause and the remedy."""


class DeviceError(Error):
    """The device cannot be used, so no other way of building would help."""


class LinkIsDown(DeviceError):
    """The USB GPU is plugged in, and does not answer."""


class NodesRefused(Error):
    """The model could be built without these of its nodes. The message lacks that remedy, and may have others."""

    def __init__(self, message: str, nodes: Iterable[str]) -> None:
        super().__init__(message)
        self.nodes = list(nodes)


def choices(wrong: object, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the likely one, and all the valid ones."""
    import difflib

    names = list(known)
    close = difflib.get_close_matches(str(wrong), names, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Known: {', '.join(names) or 'none'}."


def whole_number(what: str, value: object, lowest: int, highest: int) -> int:
    """An integer in range, from a number or from its digits as typed on a command line."""
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and lowest <= int(text) <= highest):
        raise Error(f"{what} is {value!r}. Give a whole number from {lowest} to {highest}.")
    return int(text)


def require_python_for_building() -> None:
    """onnxruntime, which every build is checked against, has no release that we can use for an older one."""
    if sys.version_info < (3, 11):  # noqa: UP036 - loading works with 3.10
        raise Error(
            f"building needs Python 3.11 or later, and this is {sys.version.split()[0]}, which can only load. "
            "Install this package into a newer Python, or cross-build on another machine."
        )


def print_any_name() -> None:
    """A file's name need not be in the terminal's encoding. Standard error already escapes what it cannot show."""
    if isinstance(sys.__stdout__, io.TextIOWrapper) and sys.__stdout__.errors == "strict":
        sys.__stdout__.reconfigure(errors="backslashreplace")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
