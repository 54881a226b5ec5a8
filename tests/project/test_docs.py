"""The manual's examples run, its links lead somewhere, and its list of ops is current."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tvm_bn
from tvm_bn.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Blocks marked `python` are whole programs; those marked `py` are fragments."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """Only the pages that change the process or start others get their own, since its imports take ten seconds."""
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    if page.stem in ("cluster", "relay"):
        subprocess.run([sys.executable, "example.py"], check=True)
    else:
        runpy.run_path("example.py", run_name="__main__")


def test_commands_on_the_example_model_run(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    for script in re.findall(r'^python -c "(.*)"', text, re.MULTILINE):
        subprocess.run([sys.executable, "-c", script], check=True)
    commands = {tuple(shlex.split(line, comments=True)) for line in re.findall(r"tvm-bn (\w+ examples/.*)", text)}
    assert len(commands) > 2
    for command in sorted(commands):
        assert "cuda" in command or main(command) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\[[^]\"]+\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_list_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == runpy.run_path(str(ROOT / "docs/list_ops.py"))["page"]()


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text().lower()
    assert not [name for name in tvm_bn.__all__ if name.lower() not in text]
