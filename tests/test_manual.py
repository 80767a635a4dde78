"""The manual's code and the worked examples run as written, and its links and reference are whole."""

import doctest
import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lumen_id
from lumen_id.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    path for folder in ("datasets", "estimators", "diagnosis") for path in sorted(ROOT.glob(f"{folder}/*.py"))
]


def blocks_of(page):
    """Its Python, and in a tutorial its shell commands too. Those of other pages name the reader's own files."""
    languages = "python|sh" if page.name.startswith("tutorial-") else "python"
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def run_shell(code):
    """Plain commands of ours run in this process, which spares each the seconds of a start."""
    if re.fullmatch(r"(lumen-id [\w ,.=-]+\n)+", code):
        for line in code.splitlines():
            assert main(line.split()[1:]) == 0, line
    else:
        subprocess.run(["bash", "-eo", "pipefail", "-c", code], check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    if "gcc " in page.read_text("utf-8") and not shutil.which("gcc"):
        pytest.skip("It needs gcc.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    variables = {}
    for number, (language, code) in enumerate(blocks_of(page)):
        if language == "sh":
            run_shell(code)
        else:
            Path(f"block_{number}.py").write_text(code, "utf-8")
            variables = runpy.run_path(f"block_{number}.py", variables, run_name="__main__")
    if page.name.startswith("tutorial-"):
        assert Path(page.name.removeprefix("tutorial-")).with_suffix(".png").exists()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "name", [name for name in lumen_id.__all__ if ">>>" in (getattr(lumen_id, name).__doc__ or "")]
)
def test_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(getattr(lumen_id, name).__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_site_builds_with_every_page(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert "Box-Jenkins" in (tmp_path / "search/search_index.json").read_text("utf-8")
    assert (tmp_path / "examples/datasets/HeatedTank.mo").exists()


def test_every_public_name_is_documented():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    for package in (name for name in lumen_id.__all__ if (ROOT / "lumen_id" / name).is_dir()):
        module = importlib.import_module(f"lumen_id.{package}")
        for name in module.__all__:
            assert getattr(module, name).__doc__, name
            assert f"`{name}" in reference, f"Run `python docs/make_api.py` to add {name}."
