"""The task that writes a report of the build."""

from pathlib import Path
from typing import Any

from ..formats.files import replacing, sha256_json
from .project import Project
from .task import BuildEvent, BuildTask, Built, Record


class ReportTask(BuildTask):
    verb = "report"
    record_name = "report.json"
    command_string = "TINYGRAD_REPORTCOMSTR"

    def __init__(self, project: Project, env: Any, page: Path) -> None:
        super().__init__(project, env, page, project.folder / project.relative(page).lstrip("/"))
        project.has_report = True

    def _events(self) -> list[tuple[BuildTask, BuildEvent]]:
        tasks = [getattr(node.attributes, "tinygrad_task", None) for node in self.sources]
        wanted = dict.fromkeys(part for task in tasks if task for part in (*task.made_from, task))
        return [(task, event) for task in wanted if (record := task.record()) and (event := record.get("event"))]

    def recipe_parts(self) -> dict[str, Any]:
        return {"events": sha256_json([event for _, event in self._events()])}

    def explain(self, record: Record) -> str:
        return "new builds"

    def build(self, reason: str) -> Built:
        self.announce(self.verb, reason)
        from .report_page import page_of

        with replacing(self.artifact) as file:
            file.write(page_of(self._events()).encode(errors="replace"))
        return Built([self.artifact])
