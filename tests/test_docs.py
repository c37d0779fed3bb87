"""The manual's code runs, its links lead somewhere, and its API page names everything.

A page's Python blocks run in order as one program, in an empty folder. The page is skipped if they mention
CUDA or OpenCL and there is no such device. `cli/test_manual.py` has the shell blocks.
"""

import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gemmsmith as gs
from gemmsmith.core.activation import NAMES as ACTIVATIONS
from gemmsmith.core.requantize import ROUNDINGS
from gemmsmith.cpu.planning.table import LEVELS
from tests.support import unavailable

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def program_of(text):
    """The Python blocks, with blank lines between them so that a traceback gives the page's line numbers."""
    program = ""
    for fence in FENCE.finditer(text):
        if fence[2] == "python":
            program += "\n" * (text.count("\n", 0, fence.start(3)) - program.count("\n"))
            program += re.sub(f"(?m)^{fence[1]}", "", fence[3])
    return program


def skip_unless_runnable(program):
    code = re.sub("#.*", "", program)
    for library in re.findall(r"(?m)^(?:import|from) (\w+)", code):
        if importlib.util.find_spec(library) is None:
            unavailable(f"{library} is not installed")
    for family, skip in (("cuda", pytest.skip), ("opencl", unavailable)):
        if family in code and not any(name.startswith(family) for name in gs.devices()):
            skip(f"no {family} device")


def broken_links(page):
    prose = re.sub("`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def anchors_of(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_code_runs(page, tmp_path):
    program = program_of(page.read_text("utf-8"))
    assert program.strip()
    skip_unless_runnable(program)
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program, "utf-8")
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_only_python_blocks_are_taken_and_they_keep_their_lines():
    text = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert program_of(text) == "\n\na = 1\n\n\n\n\n\n\nb = a\n"


def test_missing_files_and_headings_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## `3-D` views\n[a](#3-d-views) [b](page.md#gone) ![c](gone.svg) [d](https://a.b) `e[0](f)`"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.svg"]


def test_every_name_is_documented():
    sources = "".join(path.read_text("utf-8") for path in Path(gs.__file__).parent.rglob("*.py"))
    variables = re.findall(r"GEMMSMITH_[A-Z_]+", sources)
    isas = [level.isa.name for level in LEVELS]
    options = inspect.signature(gs.matmul).parameters
    wanted = {
        "api.md": [*gs.__all__, *options, *ACTIVATIONS, *isas, *variables],
        "quantization.md": ROUNDINGS,
    }
    for name, words in wanted.items():
        text = (ROOT / "docs" / name).read_text("utf-8")
        assert [word for word in words if not re.search(rf"`{word}\b", text)] == []
