"""Runs the examples of the README and the docs, each page in one empty folder.

A page's `python` blocks run in order in one namespace. In a `console` block, the shell runs each
line that starts with `$ `, and every other line must appear in that command's output. There,
`...` stands for any text, and a command goes on after a final backslash or through a here-document.
Other blocks do not run.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(
    r"""^\$\ (?P<command>
            .*<<\ ?['"]?(?P<end>\w+)['"]?.*\n (?:.*\n)*? (?P=end)\n
          | (?:.*\\\n)* .*\n
        )
        (?P<expected>(?:(?!\$\ ).*\n)*)""",
    re.MULTILINE | re.VERBOSE,
)


def run_page(page, namespace):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        language, code = block[2], textwrap.dedent(block[3])
        if language == "python":
            # The blank lines make a traceback point at the page's own line.
            padding = "\n" * text.count("\n", 0, block.start(3))
            exec(compile(padding + code, page, "exec"), namespace)
        elif language == "console":
            assert code.startswith("$ "), f"a console block starts with a command:\n{code}"
            for step in COMMAND.finditer(code):
                run_command(step["command"], step["expected"])


def run_command(command, expected):
    done = subprocess.run(
        command,
        shell=True,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    transcript = f"$ {command}{done.stdout}"
    # An example may fail only if it shows the error.
    shows_error = re.search(r"^keyshared: ", expected, re.MULTILINE)
    assert done.returncode == 0 or shows_error, transcript
    for line in expected.splitlines():
        pattern = ".*".join(map(re.escape, line.strip().split("...")))
        assert re.search(pattern, done.stdout), f"{line!r} is missing from:\n{transcript}"


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return {"__name__": "__main__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, namespace):
    run_page(page, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "example",
    ["```python\nassert 1 == 2\n```", "```console\n$ echo 1\n2\n```", "```console\n$ false\n```"],
)
def test_a_wrong_example_is_caught(example, namespace, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(example)
    with pytest.raises(AssertionError):
        run_page(page, namespace)
