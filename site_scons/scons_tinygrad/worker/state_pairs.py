"""Turns a build file's `state`, which may hold patterns, into pairs of an input and the output that feeds it."""

from collections.abc import Mapping, Sequence

from ..errors import Error, choices


def resolved(
    state: Mapping[str, str] | None, inputs: Sequence[str], outputs: Sequence[str], *, hides_all: bool
) -> tuple[dict[str, str], list[str]]:
    """Also returns the outputs that are left out of a call's results: those that a pattern pairs, or else all."""
    named = {name: f"next_{name}" for name in inputs if f"next_{name}" in outputs} if state is None else dict(state)
    patterns = {name: named.pop(name) for name in list(named) if "*" in name and name not in inputs}
    for name, output in named.items():
        if name not in inputs:
            raise Error(f"state names {name!r}, which is not an input. {choices(name, [*dict.fromkeys(inputs)])}")
        if output not in outputs:
            raise Error(f"state names {output!r}, which is not an output. {choices(output, [*dict.fromkeys(outputs)])}")
    matched: dict[str, str] = {}
    for pattern, replacement in patterns.items():
        for name, output in _matches(pattern, replacement, inputs, outputs).items():
            if name not in named and matched.setdefault(name, output) != output:
                raise Error(f"state feeds {name!r} from both {matched[name]!r} and {output!r}. Narrow its patterns.")
    return named | matched, list(dict.fromkeys((named | matched if hides_all else matched).values()))


def _matches(pattern: str, replacement: str, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    if pattern.count("*") != 1 or replacement.count("*") != 1:
        raise Error(f"state pairs {pattern!r} with {replacement!r}. Give each of them one *, as in 'past.*'.")
    before, after = pattern.split("*")
    fitting = (name for name in inputs if name.startswith(before) and name[len(before) :].endswith(after))
    pairs = {name: replacement.replace("*", name[len(before) : len(name) - len(after)]) for name in fitting}
    missing = [name for name, output in pairs.items() if output not in outputs]
    # A lone star fits every input, so there the outputs say which ones are meant.
    if missing and pattern != "*":
        raise Error(f"state pairs {missing[0]!r} with {pairs[missing[0]]!r}, which is not an output. Mend the pattern.")
    if len(missing) == len(pairs):
        known = ", ".join(list(dict.fromkeys(inputs))[:10])
        raise Error(f"the pattern {pattern!r} in state pairs no input with an output. The inputs start with {known}.")
    return {name: output for name, output in pairs.items() if name not in missing}
