"""An enumeration of strings that works on Python 3.10, which robots have and which lacks `enum.StrEnum`."""

import enum


class Word(str, enum.Enum):
    """Each member prints and formats as its value."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]
