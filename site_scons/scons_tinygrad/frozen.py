"""A frozen dataclass that is quick to define.

Python compiles six methods for each, and a build defines over a hundred in each of its processes. This compiles one,
and leaves it to mypy to see that no field is assigned.
"""

import dataclasses
import operator
from typing import Any, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: Class) -> Class:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out
    fields = dataclasses.fields(dataclasses.dataclass(cls, repr=False, eq=False))
    # With these two it gives a tuple, however few the fields.
    compared = operator.attrgetter("__module__", "__doc__", *(field.name for field in fields if field.compare))

    def equals(self: Any, other: Any) -> bool:
        return compared(self) == compared(other) if other.__class__ is self.__class__ else NotImplemented

    def hashed(self: Any) -> int:
        return hash(compared(self))

    def shown(self: Any) -> str:
        items = (f"{field.name}={getattr(self, field.name)!r}" for field in fields if field.repr)
        return f"{type(self).__qualname__}({', '.join(items)})"

    for name, method in {"__eq__": equals, "__hash__": hashed, "__repr__": shown}.items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return cls
