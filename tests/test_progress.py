"""Progress bars show in a terminal, and nowhere else."""

import io
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lumen_id import _progress
from lumen_id.cli import main


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr(_progress, "_DELAY", 0)


def counted():
    return list(_progress.with_progress("Counting", range(3), 3))


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch):
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    assert counted() == [0, 1, 2]
    assert "Counting:" in shown.getvalue() and "left" in shown.getvalue() and not _progress._bars


def test_a_pipe_and_a_worker_get_none(monkeypatch, capsys):
    assert counted() == [0, 1, 2] and not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(counted).result() == [0, 1, 2] and not shown.getvalue()


def test_a_fit_is_the_same_under_a_bar(heater, monkeypatch):
    expected = heater.model("linear")
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    assert heater.fit(family="linear").summary == expected.summary and "Fitting:" in shown.getvalue()


def test_bash_completes_commands_and_options(capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out + 'function=$(complete -p lumen-id | grep -o "_shtab[a-z_]*")\n'
    for words in ("fit-d", "fit --eff", "fit --effort th"):
        script += (
            f"COMP_WORDS=(lumen-id {words}); COMP_CWORD={len(words.split())}; $function; echo $COMPREPLY\n"
        )
    found = subprocess.run(["bash"], input=script, text=True, capture_output=True, check=True).stdout
    assert found.split() == ["fit-diagnoser", "--effort", "thorough"]
