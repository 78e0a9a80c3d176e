"""The manual's links."""

import re

from support import needs


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_leads_to_a_file_and_a_heading():
    pages = [page for pattern in ("*.md", "docs/**/*.md", "examples/*.md") for page in needs.ROOT.glob(pattern)]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", without_code(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert len(pages) > 30 and not broken, "\n".join(broken)
