"""A copy of the installed tinygrad in which nothing keeps its name but what tinygrad exports."""

import re
import shutil

from scons_tinygrad.host import toolchain

_EXPORTED = {"Tensor", "TinyJit", "Device", "Context", "GlobalCounters", "Variable"}
_ATTRIBUTES = {"uop": "node_of_graph", "_buf": "_opaque_memory", "captured": "recording", "unique_num": "numbering"}


def write(root):
    """Every module moves, and every class is renamed. So are the attributes that we use most."""
    package = root / "tinygrad"
    unused = shutil.ignore_patterns("__pycache__", "viz", "llm")
    shutil.copytree(toolchain.package_folder("tinygrad"), package, ignore=unused)
    tops = [
        path for path in package.iterdir() if path.name != "__init__.py" and (path.is_dir() or path.suffix == ".py")
    ]
    moved = re.compile(rf"(?<=tinygrad\.)({'|'.join(path.stem for path in tops)})\b|(?<=[\"./])runtime(?=\"|\.ops_|/s)")
    for path in tops:
        path.rename(path.with_stem(f"{path.stem}_moved"))
    texts = {path: path.read_text() for path in package.rglob("*.py")}
    # The generated bindings take long to search, and mirror C's names.
    own = [path for path in texts if "autogen" not in path.parts or path.name == "__init__.py"]
    classes = {name for path in own for name in re.findall(r"(?m)^class ([A-Z]\w+)", texts[path])} - _EXPORTED
    # Only the case of the letters changes, since tinygrad finds devices and renderers by their names in one case.
    names = {name: name[0].lower() + name[1:].upper() for name in classes} | _ATTRIBUTES
    for path, text in texts.items():
        text = moved.sub(r"\g<0>_moved", text)
        if path in own:
            text = re.sub(r"(?<!ctypes\.)\b\w+", lambda word: names.get(word[0], word[0]), text)
        else:
            text = re.sub(r"(?<=\bc\.)\w+", lambda word: names.get(word[0], word[0]), text)
        path.write_text(text)
    return root
