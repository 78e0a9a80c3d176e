"""Prints the table of operators in docs/reference/operators.md."""

from collections import defaultdict

import onnx

from ...formats import onnx_random
from . import DEFINITIONS, Definition


def _entry(definitions: list[Definition]) -> str:
    """With the inputs that must be constants, by ONNX's names for them."""
    newest = max(definitions, key=lambda definition: definition.since)
    formal = (
        onnx.defs.get_schema(newest.name, newest.domain).inputs if onnx.defs.has(newest.name, newest.domain) else []
    )
    fixed = [item.name for place, item in enumerate(formal) if newest.is_fixed(place)]
    return f"`{newest.name}`" + (f" ({', '.join(fixed)})" if fixed else "")


def markdown() -> str:
    families = defaultdict(list)
    for (domain, _), definitions in sorted(DEFINITIONS.items()):
        if domain != onnx_random.DOMAIN:  # no model has those
            families[domain, definitions[0].family if not domain else ""].append(_entry(definitions))
    rows = [
        f"| {domain or family.capitalize()} | {', '.join(entries)} |"
        for (domain, family), entries in sorted(families.items())
    ]
    return "\n".join(["| Family or domain | Operators, with the inputs that must be constants |", "|---|---|", *rows])


if __name__ == "__main__":
    print(markdown())
