"""Follows a page of docs/guides/ as a reader would.

A block whose first line is a comment with a file's name is saved as that file. A block of shell commands is run,
unless it starts with "# Once", which installs things that `.ci/install` has installed. One that starts with
"# On the robot" is left to the test. A command that ends with "# fails" must fail.
"""

import os
import re
import shlex
import sysconfig

from . import needs

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"(?:#|//|<!--) (\S*(?:\.\w+|SConstruct|SConscript))(?: -->)?\n")
_DOWNLOAD = re.compile(r"^curl -LO \S+/(\w+)\.onnx$", re.MULTILINE)


def blocks_of(name):
    return _BLOCK.findall((needs.ROOT / f"docs/guides/{name}.md").read_text())


def shell(project, commands, env=None):
    """The models come from ../shared, which has the same files as their addresses."""
    commands = _DOWNLOAD.sub(lambda found: f"cp {shlex.quote(str(needs.shared_model(found[1])))} .", commands)
    commands = re.sub(r"^(.*)  # fails$", r"if \1; then exit 1; fi", commands, flags=re.MULTILINE)
    path = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    return project.run("bash", "-ec", commands, env=path | (env or {})).output


def follow(project, name, edit=lambda text: text):
    """Returns all that its commands print."""
    output = ""
    for language, text in blocks_of(name):
        if found := _FILE_NAME.match(text):
            (project / found[1]).parent.mkdir(parents=True, exist_ok=True)
            (project / found[1]).write_text(edit(text))
        elif language == "sh" and not text.startswith(("# Once", "# On the robot")):
            output += shell(project, edit(text))
    return output
