"""Runs the examples of each page, in order, in one namespace and an empty folder that has a copy of specs/.

A `python` block is run. An `opt` block that starts with `# NAME.opt` is written to that file. Of a `sh` block, the
`optgen` commands are run, except that a benchmark's arguments are only parsed. `no-run` after the language opts out.
"""

import importlib
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from optgen.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_command(line):
    words = shlex.split(line, comments=True)[1:]
    words, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    if words[0] == "bench":
        main.commands["bench"].make_context("bench", words[1:])
        return
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    if target:
        Path(target).write_text(result.stdout, encoding="utf-8")
    importlib.invalidate_caches()


def run_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        language, code = block[2].strip(), textwrap.dedent(block[3])
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(3))  # so that a traceback points into the page
            exec(compile(lines_above + code, str(page), "exec"), namespace)
        elif language == "opt" and (name := re.match(r"# (\S+\.opt)\n", code)):
            Path(name[1]).write_text(code, encoding="utf-8")
        elif language in ("sh", "bash"):
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("optgen "):
                    run_command(line)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]


@each_page
def test_examples_run(page, scratch):
    run_page(page)


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("block", ["python\nassert 1 == 2", "sh\noptgen explain no_such_rule"])
def test_a_broken_example_fails(block, scratch):
    page = scratch / "page.md"
    page.write_text(f"```python no-run\n1 / 0\n```\n\n```{block}\n```\n")
    with pytest.raises(AssertionError):
        run_page(page)
