"""One self-contained HTML page about the build, made from the tasks' records."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from ..formats import manifest as manifests
from ..formats import quantisation, verdict
from ..formats.events import KernelCost, shares_of_machine, title_of
from ..formats.quantisation import Quantisation
from ..formats.verification import Verification
from .compile_task import CompileTask
from .task import BuildEvent, BuildTask

_ORIGINS = {"compiled": "built", "local": "CacheDir hit", "remote": "remote cache hit"}
_KEY = {"working": "working", "gpu": "holding the GPU lock", "cached": "cache hit", "waiting": "waiting, or storing"}


def page_of(events: list[tuple[BuildTask, BuildEvent]]) -> str:
    compiled = [(task, event) for task, event in events if isinstance(task, CompileTask)]
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Build report</title><style>{style}</style><h1>Build report</h1>"
        f"{_timeline(events)}{_artifacts(compiled)}{_quantisations(compiled)}{_fp16_costs(compiled)}"
        f"{_slowest(compiled)}{_warps(compiled)}</html>\n"
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int], kind: str = "") -> str:
    """Cells are HTML already."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(
            f'<{tag} class="{"number" * (index in numbers)}">{cell}</{tag}>' for index, cell in enumerate(cells)
        )

    return f'<table class="{kind}">{row("th", headings)}{"".join(row("td", cells) for cells in rows)}</table>'


def _timeline(events: Sequence[tuple[BuildTask, BuildEvent]]) -> str:
    run = max((event["run"] for _, event in events), default=0)
    latest = sorted(
        (pair for pair in events if pair[1]["run"] == run), key=lambda pair: pair[1].get("admitted", pair[1]["start"])
    )
    length = max((event["end"] - run for _, event in latest), default=1)

    def bar(kind: str, start: float, end: float) -> str:
        return (
            f'<span class="{kind}" title="{_KEY[kind]}" '
            f'style="left:{(start - run) / length:.2%};width:{(end - start) / length:.2%}"></span>'
        )

    rows = []
    for task, event in latest:
        start, end = event.get("admitted", event["start"]), event.get("released", event["end"])
        bars = bar("waiting", event["start"], event["end"]) + bar(
            "cached" if event.get("origin") in ("local", "remote") else "working", start, end
        )
        if "gpu_locked" in event:
            bars += bar("gpu", event["gpu_locked"], event["gpu_unlocked"])
        rows.append([escape(f"{task.verb} {task.label}"), f'<div class="track">{bars}</div>', f"{end - start:.1f} s"])
    key = "".join(f'<span class="{kind}"></span>{text}' for kind, text in _KEY.items())
    return f'<h2>The last run that built something: {length:.1f} s</h2><p class="key">{key}</p>' + _table(
        ["Step", "", "Time"], rows, [2], "timeline"
    )


def _artifacts(events: Sequence[tuple[CompileTask, BuildEvent]]) -> str:
    rows = []
    for task, event in events:
        checked = _verification(task)
        hits, misses = event.get("kernel_hits", 0), event.get("kernel_misses", 0)
        size = task.artifact.stat().st_size
        cells = [
            task.label,
            event["reason"],
            _ORIGINS[event["origin"]],
            *(_verification_cells(checked) if checked else [""] * 3),
            f"{hits} / {hits + misses}" if hits + misses else "",
        ]
        rows.append([*map(escape, cells), f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"])
    headings = ["Artifact", "Why it was built", "How", "Reference", "Precision", "Check", "Cached kernels", "Size"]
    return "<h2>Artifacts</h2>" + _table(headings, rows, [6, 7])


def _verification(task: CompileTask) -> Verification:
    """Of an artifact with several variants, it returns the one that was checked least well."""
    checked = [own.verification for own in manifests.read(task.artifact).variants] if task.has_manifest else []
    return max(
        checked,
        key=lambda own: (len(verdict.warnings(own)), max(own.get("share_of_limit", {}).values(), default=0)),
        default=Verification(),
    )


def _verification_cells(checked: Verification) -> list[str]:
    reference = "unchecked" if verdict.why_unchecked(checked) else str(checked["reference"])
    findings = filter(None, [verdict.closeness(checked), *verdict.warnings(checked)])
    return [reference, verdict.precision(checked), "; ".join(findings)]


def _quantisations(events: Sequence[tuple[CompileTask, BuildEvent]]) -> str:
    records = {
        " ".join(filter(None, [task.label, own.variant.entry])): own.quantisation
        for task, _ in events
        for own in (manifests.read(task.artifact).variants if task.has_manifest else ())
        if own.quantisation
    }
    if not records:
        return ""
    return (
        "<h2>Error from the float model</h2><p>The RMS of each output's difference, as a share of its own RMS. For an "
        "integer output, the share of its elements that differ. A layer's cost is the error that it would cause "
        "alone.</p>"
    ) + "".join(f"<h3>{escape(label)}</h3>{_quantisation(record)}" for label, record in records.items())


def _quantisation(record: Quantisation) -> str:
    sentences = [f"It has {quantisation.summary(record)}.", f"It was measured on {quantisation.measured_on(record)}."]
    if unreached := record.get("unreached"):
        sentences.append(f"Not quantised: {quantisation.title_of(unreached)}.")
    sentences += (f"Warning: {line}" for line in quantisation.warnings(record))
    errors = [
        [escape(name), f"{error:.3g}", f"{record['limits'][name]:g}" if name in record["limits"] else "none"]
        for name, error in record["errors"].items()
    ]
    kept = [
        [escape(", ".join(own["nodes"])), own["precision"], f"{own['share']:.1%}", escape(quantisation.cost_of(own))]
        for own in record["kept"]
    ]
    headings = ["Layer", "Kept in", f"Share of the {quantisation.whole_of(record)}", f"Cost in {record['precision']}"]
    return (
        f"<p>{escape(' '.join(sentences))}</p>"
        + _table(["Output", "Error", "Limit"], errors, [1, 2])
        + (_table(headings, kept, [2]) if kept else "")
    )


def _fp16_costs(events: Sequence[tuple[CompileTask, BuildEvent]]) -> str:
    rows = []
    for task, _ in events:
        checked = _verification(task)
        rows += [[task.label, name, f"{cost:.3%}"] for name, cost in checked.get("fp16_cost", {}).items()]
        overflows = (pair for pair in checked.get("left_out", {}).items() if "fp16" in pair[1])
        rows += [[task.label, f"{cause} on {title}", ""] for title, cause in overflows]
    if not rows:
        return ""
    return (
        "<h2>What rounding costs</h2><p>The furthest that each output is from the same model's in fp32, as a share "
        "of its largest value. For an integer output, the share of its elements that differ. It is measured on the "
        "builder's <code>inputs</code>, or else on seeded ones, which can cost much more than real ones.</p>"
    ) + _table(["Artifact", "Output", "Cost"], ([escape(cell) for cell in row] for row in rows), [2])


def _cards(title: str, cards: Sequence[tuple[str, str]]) -> str:
    body = "".join(f"<section><h3>{escape(label)}</h3>{content}</section>" for label, content in cards)
    missing = "<p>None here: these come from compiles on this machine, not from cache hits.</p>"
    return f"<h2>{title}</h2>" + (f'<div class="cards">{body}</div>' if cards else missing)


def _kernel_cell(kernel: KernelCost) -> str:
    everything = ", ".join([*kernel["nodes"], kernel["name"]])
    return f'<span title="{escape(everything)}">{escape(title_of(kernel))}</span>'


def _slowest(events: Sequence[tuple[CompileTask, BuildEvent]]) -> str:
    cards = []
    for task, event in events:
        if kernels := event.get("slowest_kernels"):
            rows = [
                [_kernel_cell(kernel), f"{kernel['ms']:.3f}", f"{kernel['share']:.0%}", *shares_of_machine(kernel)]
                for kernel in kernels
            ]
            cards.append((task.label, _table(["Nodes", "ms", "Share", "Arithmetic", "Bandwidth"], rows, [1, 2, 3, 4])))
    return _cards("Slowest kernels, timed during the build", cards)


def _warps(events: Sequence[tuple[CompileTask, BuildEvent]]) -> str:
    def images(pictures: Sequence[str]) -> str:
        return "".join(
            f'<img alt="{text}" src="data:image/png;base64,{escape(data)}">'
            for text, data in zip(("test card", "warped"), pictures)
        )

    return _cards(
        "Warps: a test card, and what the artifact makes of it",
        [(task.label, images(event["pictures"])) for task, event in events if "pictures" in event],
    )
