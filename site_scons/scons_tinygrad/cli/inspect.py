"""`inspect`: reads a manifest, or a thneed's header, and runs nothing."""

import argparse
import dataclasses
from typing import Any

from ..formats import quantisation, thneed, verdict
from ..formats.artifact import artifact_of
from ..formats.deadline import Deadline
from ..formats.images import Image
from ..formats.manifest import Manifest
from ..formats.quantisation import Quantisation
from ..formats.sizes import in_words
from ..formats.verification import Verification
from ..runtime.thneed_engine import spec_of
from . import text
from .opened import manifest_of

_WIDEST = 80


def run(options: argparse.Namespace) -> dict[str, Any]:
    artifact = artifact_of(options.artifact)
    if manifest := manifest_of(artifact):
        found = _without_details(manifest) | ({"warps": list(manifest.warps)} if manifest.warps else {})
        return found | {"others": [_without_details(own) for own in manifest.variants[1:]]}
    recording = thneed.read(artifact)
    return {
        "kind": "thneed",
        "name": artifact.name,
        "inputs": [dataclasses.asdict(spec_of(port)) for port in recording.inputs],
        "outputs": [dataclasses.asdict(spec_of(port)) for port in recording.outputs],
        "file": {"size": artifact.stat().st_size},
        "stats": {
            "kernels": len(recording.kernels),
            "objects": len(recording.objects),
            "binaries": len(recording.binaries),
        },
    }


def _without_details(manifest: Manifest) -> dict[str, Any]:
    kept = {key: value for key, value in manifest.document().items() if key not in ("vectors", "layers", "others")}
    return kept | {"part": manifest.variant.label or None}


def show(found: dict[str, Any]) -> None:
    rows = [(found["kind"], found["name"]), ("size", text.size(found["file"]["size"]))]
    if "profile" in found:
        flags = " ".join(f"{key}={value}" for key, value in found["flags"].items())
        rows += [
            *(("chunk", f"{chunk['name']}, {text.size(chunk['size'])}") for chunk in found["chunks"]),
            ("weights", found["weights"] and f"{found['weights']['name']}, {text.size(found['weights']['size'])}"),
            ("openpilot", found.get("role")),
            *(("warp", camera) for camera in found.get("warps", ())),
            ("profile", f"{found['profile']}: {flags}" if flags else found["profile"]),
            ("target", f"{found['target']['device']} {found['target']['arch']}"),
            ("platform", found["target"].get("platform") or None),
            ("tinygrad", found["tinygrad"] and f"{found['tinygrad']['version']} ({found['tinygrad']['digest'][:12]})"),
            ("compiler", found["compiler"]),
            ("deadline", found["deadline"] and f"a p99 of {Deadline(**found['deadline'])}"),
        ]
    for variant in (found, *found.get("others", ())):
        rows += _variant_rows(variant)
    text.table(row for row in rows if row[1] is not None)


def _variant_rows(found: dict[str, Any]) -> list[tuple[str, Any]]:
    rows: list[tuple[str, Any]] = []
    if "profile" in found:
        source, shared = found["source"], found["variant"]
        rows += [
            ("part", found["part"]),
            ("source", source and f"{source['path']} ({source['sha256'][:12]})"),
            ("checkpoint", found["checkpoint"]),
            *_verification_rows(found["verification"]),
            *_quantisation_rows(found["quantisation"]),
            *(("dimension", _dimension_line(own)) for own in shared.get("dimensions", ())),
            *(("state", f"{output} of another entry feeds {name}") for name, output in shared["reads"].items()),
            *(("state", f"{output} feeds {name} of another entry") for name, output in shared["writes"].items()),
        ]
    for side in ("input", "output"):
        rows += [
            (side, f"{spec['name']}: {spec['dtype']} {_shape_of(spec)} on {spec['device']}")
            for spec in found[f"{side}s"]
        ]
    rows += [("image", _image_line(spec["name"], spec["image"])) for spec in found["inputs"] if spec.get("image")]
    rows += [("state", f"{output} feeds {name}") for name, output in found.get("state", {}).items()]
    rows += [("constant", f"{name} = {_short(value)}") for name, value in found.get("constants", {}).items()]
    rows += [("property", f"{name}: {_short(value)}") for name, value in found.get("metadata", {}).items()]
    for name, bounds in found.get("slices", {}).items():
        rows.append(
            (
                "slice",
                f"{name}: {':'.join('' if bound is None else str(bound) for bound in bounds[: 3 if bounds[2] else 2])}",
            )
        )
    return [*rows, *found["stats"].items()]


def _image_line(name: str, record: dict[str, Any]) -> str:
    image = Image.from_record(record)
    return f"{name}: {image.title}, {image.fit} to {image.width}x{image.height} {image.channels}"


def _dimension_line(dimension: dict[str, Any]) -> str:
    how = ", which grows" if dimension["grows"] else f", as long as {dimension['follows']}" * bool(dimension["follows"])
    after = " after the call" * dimension["is_after_call"]
    sizes = in_words(range(dimension["low"], dimension["high"] + 1, dimension["step"]))
    return f"{dimension['name']}: {sizes}{how}{after}"


def _shape_of(spec: dict[str, Any]) -> str:
    return f"up to {tuple(spec['shape'])}" if spec.get("lengths") or spec.get("varying") else str(tuple(spec["shape"]))


def _short(value: object) -> str:
    line = " ".join(str(value).split())
    return line if len(line) <= _WIDEST else f"{line[:_WIDEST]}..."


def _quantisation_rows(record: Quantisation) -> list[tuple[str, str]]:
    if not record:
        return []
    rows = [("layers", quantisation.summary(record)), ("measured on", quantisation.measured_on(record))]
    for name, error in record["errors"].items():
        limit = record["limits"].get(name)
        rows.append(("error", f"{name}: {error:.3g}, {'with no limit' if limit is None else f'limit {limit:g}'}"))
    for layer in record["kept"]:
        facts = f"{layer['share']:.1%} of the {quantisation.whole_of(record)}"
        cost = f"alone in {record['precision']} it would cost {quantisation.cost_of(layer)}"
        rows.append((f"kept in {layer['precision']}", f"{quantisation.title_of(layer['nodes'])}: {facts}; {cost}"))
    if unreached := record.get("unreached"):
        rows.append(("not quantised", quantisation.title_of(unreached)))
    return [*rows, *(("warning", line) for line in quantisation.warnings(record))]


def _verification_rows(checked: Verification) -> list[tuple[str, str | None]]:
    warnings = [("warning", line) for line in verdict.warnings(checked)]
    if verdict.why_unchecked(checked):
        return [("verified", "no"), *warnings]
    places = " and the ".join(["host"] * checked["checked_on_host"] + ["target"] * checked["checked_on_target"])
    costs = checked.get("fp16_cost", {})
    return [
        ("verified", f"against {checked['reference']}, on the {places}; {verdict.closeness(checked)}"),
        ("precision", verdict.precision(checked) or None),
        *((f"{checked['precision'][name]} costs", f"{name}: {cost:.2g}") for name, cost in costs.items()),
        *(("left out", f"{title}: {cause}") for title, cause in checked.get("left_out", {}).items()),
        *warnings,
    ]
