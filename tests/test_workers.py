"""`Workers` on the local machine."""

import os
import signal
import subprocess
import sys
import time
from itertools import count, islice

import psutil
import pytest

from lumen_id import LumenError, Workers

KINDS = pytest.mark.parametrize(("workers", "compiled"), [(1, False), (2, True), (2, False)])

# Has no main guard. Each task leaves a file, and then takes as long as the argument says.
SCRIPT = """
import pathlib, sys, time
from lumen_id import Workers

def work(task, seconds=float(sys.argv[1])):
    pathlib.Path(f"started-{task}").touch()
    time.sleep(seconds)
    return task * task

print("begun", flush=True)
try:
    print(list(Workers(2).map(work, range(6))))
except KeyboardInterrupt:
    print("interrupted")
"""


@KINDS
def test_results_come_in_the_order_of_the_tasks(workers, compiled):
    def work(task):
        time.sleep(0.02 * (task % 3 == 0))
        return -task

    assert list(Workers(workers).map(work, range(30), compiled=compiled)) == [-n for n in range(30)]


@KINDS
def test_tasks_are_drawn_only_a_little_ahead(workers, compiled):
    tasks = count()
    assert list(islice(Workers(workers).map(abs, tasks, compiled=compiled), 5)) == [0, 1, 2, 3, 4]
    assert next(tasks) < 20


@KINDS
def test_an_error_arrives_in_its_place_and_the_workers_live_on(workers, compiled):
    def work(task):
        if task in (2, 3):
            raise LumenError(f"Task {task} is bad.")
        return task

    pool = Workers(workers)
    results = pool.map(work, range(40), compiled=compiled)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(LumenError, match=r"^Task 2 is bad\.$"):
        next(results)
    assert list(pool.map(abs, [-1, -2], compiled=compiled)) == [1, 2]


@pytest.mark.parametrize("compiled", [True, False])
def test_work_that_a_task_starts_stays_in_that_task(compiled):
    def work(_):
        return set(Workers(2).map(lambda _: os.getpid(), range(4), compiled=compiled)) == {os.getpid()}

    assert all(Workers(2).map(work, range(4), compiled=compiled))


def test_a_killed_worker_gives_a_clear_message_and_is_replaced():
    caller = os.getpid()

    def work(_):
        time.sleep(0.02) if os.getpid() == caller else os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(LumenError, match=r"worker process was killed.*--workers 1"):
        list(Workers(2).map(work, range(3000)))
    assert any(pid != os.getpid() for pid in Workers(2).map(slow_pid, range(3000)))


def slow_pid(_):
    time.sleep(0.02)
    return os.getpid()


def test_the_caller_is_one_of_the_workers():
    seen = set()
    assert any(seen.add(pid) or len(seen) == 2 for pid in Workers(2).map(slow_pid, range(3000)))
    assert os.getpid() in seen


def test_threads_work_in_a_process_that_was_forked_after_their_use():
    script = (
        "import os, signal; from lumen_id import Workers\n"
        "work = lambda: sum(Workers(2).map(abs, range(50), compiled=True))\n"
        "work(); os.wait() if os.fork() else (signal.alarm(30), print(work()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1225\n"


def test_no_workers_is_refused():
    with pytest.raises(LumenError, match="at least 1"):
        Workers(0)


def start(folder, seconds):
    (folder / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([sys.executable, "script.py", seconds], cwd=folder, start_new_session=True, **pipes)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_script_needs_no_main_guard(tmp_path):
    assert start(tmp_path, "0").communicate(timeout=60) == ("begun\n[0, 1, 4, 9, 16, 25]\n", "")


@pytest.mark.parametrize("moment", ["starting", "working"])
def test_ctrl_c_is_quiet_and_leaves_no_process(tmp_path, moment):
    script = start(tmp_path, "100")
    if moment == "starting":
        wait_until(lambda: any("LokyProcess" in " ".join(child.cmdline()) for child in script.children()))
        time.sleep(0.03)
    else:
        wait_until((tmp_path / "started-1").exists)
    children = script.children(recursive=True)
    os.killpg(script.pid, signal.SIGINT)
    assert script.communicate(timeout=30) == ("begun\ninterrupted\n", "")
    wait_until(lambda: not any(map(alive, children)))


def test_workers_end_when_their_parent_is_killed(tmp_path):
    script = start(tmp_path, "100")
    wait_until((tmp_path / "started-1").exists)
    children = script.children(recursive=True)
    script.kill()
    script.communicate(timeout=30)
    assert len(children) >= 2
    wait_until(lambda: not any(map(alive, children)))


SESSION = """
import importlib, os, pathlib, sys, time
from lumen_id import Workers

def write(value):
    pathlib.Path("mine.py").write_text(f"def answer():\\n    return {value!r}\\n")

def work(_):
    time.sleep(0.005)
    return os.getpid(), mine.answer(), pathlib.Path.cwd().name

def show(tasks=6000):
    results = []
    for result in Workers(2).map(work, range(tasks)):
        results.append(result)
        if result[0] != results[0][0]:  # either process may be the first to answer
            break
    print(len({result[0] for result in results}), *{f"{answer} {folder}" for _, answer, folder in results})

sys.path.append(os.getcwd())
write("old")
import mine
show()
write("newer")
show(20)
importlib.reload(mine)
show()
os.mkdir("other"), os.chdir("other")
show()
"""


def test_workers_run_the_callers_code_in_the_callers_folder(tmp_path):
    (folder := tmp_path / "first").mkdir()
    done = subprocess.run([sys.executable, "-c", SESSION], cwd=folder, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["2 old first", "1 old first", "2 newer first", "2 newer other"]
    assert "mine has changed on disk" in done.stderr


FORKING = """
import os, signal, sys, threading, time
from lumen_id import LumenError
from lumen_id._workers import ForkedWorkers

sys.inherited, caller = True, os.getpid()
if sys.argv[1] == "threaded":
    threading.Thread(target=time.sleep, args=[100], daemon=True).start()

def work(_):
    time.sleep(0.01)
    if os.getpid() != caller:
        return os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "killed" else [hasattr(sys, "inherited")]

with ForkedWorkers(2) as workers:
    try:
        print(*(next(filter(None, workers.map(work, range(6000)))) for _ in range(2)))
    except LumenError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(
    ("case", "printed"),
    [("plain", "[True] [True]"), ("threaded", "[False] [False]"), ("killed", "A worker process was killed")],
)
def test_a_command_forks_its_workers_unless_another_thread_runs(case, printed):
    done = subprocess.run([sys.executable, "-c", FORKING, case], capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith(printed) and not done.stderr
