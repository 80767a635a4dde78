"""What every command does when it is interrupted, the disk fills, or a file is bad."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lumen_id
from lumen_id import LumenError, Workers, fit_diagnoser, read
from lumen_id._files import atomic
from lumen_id.cli import main
from lumen_id.datasets import write_table

PROGRAM = [sys.executable, "-c", "import sys; from lumen_id.cli import main; sys.exit(main())"]
CHANNELS = "--inputs u_valve,u_power --outputs pressure,temperature"
FIT = f"fit runs.nc {CHANNELS} --model linear --order 2 --effort quick --workers 1"
WRITERS = [
    "info run.nc --report old.html",
    "info run.nc --plot old.png",
    "import runs.nc --out old.nc",
    "import runs.nc --out old.csv",
    "excite --inputs u_a --out old.csv",
    "simulate --campaign excitation --duration 5 --out old.nc",
    f"{FIT} --out old.nc",
    "predict model.nc runs.nc --out old.csv",
    "validate model.nc runs.nc --report old.html",
    "track model.nc runs.nc --out old.nc",
    "fit-diagnoser runs.nc --model model.nc --workers 1 --out old.nc",
    "diagnose diagnoser.nc runs.nc --out old.csv",
    "life model.nc runs.nc --limit wear=0.5 --history old.nc",
    "export model.nc --to casadi --out old.casadi",
    "export model.nc --to torch --out old.pt",
    "export model.nc --to torch --out old.pt2",
]
BATCHES = [
    "info logs",
    "import logs --out out.nc",
    "predict model.nc logs --out out.nc",
    "validate model.nc logs",
    "track model.nc logs --out out.nc",
    "diagnose diagnoser.nc logs --out out.nc",
    "score diagnoser.nc logs --label fault",
    "life model.nc logs --limit wear=0.5",
]


@pytest.fixture(scope="module")
def stock(heater, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("stock"), heater.model("linear")
    runs = heater.runs(range(20, 24))
    runs[:1].save(folder / "run.nc")
    runs.save(folder / "runs.nc")
    model.save(folder / "model.nc")
    fit_diagnoser(runs, model=model, workers=Workers(1)).save(folder / "diagnoser.nc")
    return folder


@pytest.fixture
def folder(stock, tmp_path, monkeypatch):
    shutil.copytree(stock, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_leaves_the_old_file(folder, command, capsys):
    if "casadi" in command:
        pytest.importorskip("casadi")
    name = command.split()[-1]
    assert main(command.split()) == 0
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[name]) * 3 // 4, limits[1]))
    try:
        status = main(command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"lumen-id: Cannot write {name}: ")
    assert contents(folder) == before


def test_storing_runs_survives_a_full_disk_or_ctrl_c_at_any_point(folder):
    script = """
import resource, signal
import pytest
from lumen_id import LumenError, read
from lumen_id.datasets._storage._shield import PatientFile

runs, write, writes = read("runs.nc"), PatientFile.write, []

def counted(file, data, interrupt_at=None):
    writes.append(len(data))
    if len(writes) == interrupt_at:
        signal.raise_signal(signal.SIGINT)
    return write(file, data)

PatientFile.write = counted
runs.save("other/runs.nc")
for point in range(1, len(writes), len(writes) // 6):
    writes.clear()
    PatientFile.write = lambda file, data: counted(file, data, point)
    with pytest.raises(KeyboardInterrupt):
        runs.save("runs.nc")
PatientFile.write = write
for size in range(0, len(open("runs.nc", "rb").read()) - 100, 12_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    with pytest.raises(LumenError, match="Cannot write"):
        runs.save("runs.nc")
"""
    before, result = contents(folder), python(script)
    assert (result.returncode, result.stderr) == (0, "")
    assert contents(folder) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_a_write_leaves_the_old_file(folder, number):
    before = contents(folder)
    command = "simulate --campaign excitation --runs 5000 --workers 2 --out runs.nc"
    process = subprocess.Popen(
        PROGRAM + command.split(), stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while not list(folder.glob(".*.part.nc")):
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(1)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    # The pipe closes only once every worker has gone too.
    message = process.communicate(timeout=60)[1]
    assert process.returncode == -number
    if number == signal.SIGKILL:
        assert message == ""
        next(folder.glob(".*.part.nc")).unlink()
    else:
        assert message == "lumen-id: interrupted. No file was left half written.\n"
    assert contents(folder) == before


@pytest.mark.parametrize("command", ["--help", "info runs.nc --json"])
def test_a_closed_pipe_is_no_error_to_report(folder, command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(PROGRAM + command.split(), stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert result.stderr == b""
    assert result.returncode in (0, 141)


def test_running_out_of_memory_gives_a_message(folder, monkeypatch, capsys):
    monkeypatch.setattr("lumen_id.fitting._validation._predict.forecast", lambda *_: bytearray(2**60))
    assert main(["predict", "model.nc", "runs.nc", "--out", "out.nc"]) == 1
    assert "out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "memory"),
    [
        ("predict model.nc run.nc --out out.nc", 10_000),
        ("predict model.nc run.nc --out out.nc", 40_000),
        ("validate model.nc run.nc", 40_000),
        ("track model.nc run.nc --out out.nc", 60_000),
        ("diagnose diagnoser.nc run.nc --out out.nc", 60_000),
        (f"{FIT} --out out.nc", 25_000),
    ],
)
def test_work_that_cannot_fit_in_memory_is_refused(folder, command, memory, monkeypatch, capsys):
    monkeypatch.setattr("lumen_id.datasets._limits._container_memory", lambda: memory)
    assert main(command.split()) == 1
    assert "GB of memory, and the limit here is" in capsys.readouterr().err


@pytest.mark.parametrize("command", BATCHES)
@pytest.mark.parametrize("flaw", ["unreadable", "incomplete", "damaged"])
def test_one_bad_log_is_reported_and_the_rest_go_on(folder, heater, command, flaw, capsys):
    for seed in 1, 3, 4:
        write_table(heater.run(seed).assign(fault=("time", ["healthy"] * 300)), f"logs/run_{seed}.csv")
    if flaw == "unreadable":
        Path("logs/run_2.csv").write_bytes(bytes(range(256)))
    elif flaw == "damaged":
        Path("logs/run_2.nc").write_bytes(Path("runs.nc").read_bytes()[:5000])
    else:
        write_table(heater.run(2).drop_vars("u_valve"), "logs/run_2.csv")
    usable = flaw == "incomplete" and command.startswith(("info", "import"))
    assert main(command.split()) == (not usable)
    printed, messages = capsys.readouterr()
    assert usable or "run_2" in messages
    if "--out" in command:
        assert {"run_1", "run_3", "run_4"} <= set(read("out.nc").names)
    else:
        assert printed


@pytest.mark.parametrize(
    "command",
    [
        "predict model.nc runs.nc --out runs.nc",
        "predict model.nc runs.nc --out ./model.nc",
        "predict model.nc . --out run.nc",
        "track model.nc runs.nc --out out.csv --report out.csv",
    ],
)
def test_an_output_may_not_replace_another_argument(folder, command, capsys):
    before = contents(folder)
    assert main(command.split()) == 1
    assert "would overwrite it" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_write_follows_a_link_and_keeps_permissions(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    with atomic(link) as scratch:
        scratch.write_text("new")
    assert link.is_symlink()
    assert (private.read_text(), private.stat().st_mode & 0o777) == ("new", 0o600)


def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(LumenError, match="Cannot write"), atomic(pipe):
        pass
    assert pipe.is_fifo()


def test_the_package_works_where_no_cache_can_be_written(stock, tmp_path):
    # A file stands wherever a cache folder would be made, which stops even root.
    shutil.copytree(
        Path(lumen_id.__file__).parent, copy := tmp_path / "lumen_id", ignore=lambda *_: ["__pycache__"]
    )
    for package in [copy, *filter(Path.is_dir, copy.rglob("*"))]:
        (package / "__pycache__").touch()
    (blocked := tmp_path / "home").touch()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    script = (
        "import sys, lumen_id; model = lumen_id.load_model(sys.argv[1])\n"
        "print(lumen_id.__file__, model.simulate([model.ports.inputs.array('nominal')] * 5).shape)"
    )
    result = python(script, stock / "model.nc", cwd=tmp_path, env=os.environ | places)
    assert (result.stdout, result.stderr) == (f"{copy / '__init__.py'} (5, 2)\n", "")


def test_a_second_start_compiles_nothing(folder):
    commands = [command for command in WRITERS if "torch" not in command and "info" not in command]
    commands += [
        f"advise runs.nc {CHANNELS}",
        f"fit runs.nc {CHANNELS} --effort quick --order 2 --hidden 2 --workers 1 --out old.nc",
        "simulate --case 4 --duration 5 --out old.nc",
        "info runs.nc",
        f"compare runs.nc {CHANNELS} --models linear --effort quick --workers 1",
        "score diagnoser.nc labelled.nc --label fault --workers 1",
        "calibrate --check",
        "simulate --campaign excitation --envelope public --out engine.nc",
        "fit engine.nc --inputs u_tfv,u_tov --outputs p_cc,r_of --model linear --order 3 --effort quick --out old.nc",
        "evaluate --case 2 --controller mpc --episodes 1 --envelope public --model old.nc --workers 1",
    ]
    write_table(read("run.nc")[0].assign(fault=("time", ["healthy"] * 300)), "labelled.nc")
    script = """
import sys
from numba.core import event
from lumen_id.cli import main

with event.install_recorder("numba:run_pass") as passes:
    assert not any([main(command.split()) for command in sys.argv[1:]])
print("compiled:", *sorted({entry.data["qualname"] for _, entry in passes.buffer}))
"""
    lines = (python(script, *commands, check=True).stdout.splitlines()[-1] for _ in range(2))
    assert "compiled:" in lines


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from lumen_id.cli._main import _parser; _parser().format_help(); print(*sys.modules)"
    )
    loaded = set(python(script, check=True).stdout.split())
    assert "argparse" in loaded
    assert not loaded & {"numpy", "numba", "pandas", "xarray", "scipy", "loky", "torch"}


@pytest.mark.parametrize(
    ("command", "also_unwanted"),
    [
        ("info run.csv", {"numba", "scipy"}),
        ("info run.nc", {"numba", "scipy"}),
        ("predict model.nc run.csv --out out.csv", {"scipy.linalg", "scipy.ndimage", "numba.np.linalg"}),
    ],
)
def test_a_small_command_loads_only_what_it_needs(folder, command, also_unwanted):
    write_table(read("run.nc"), "run.csv", units=True)
    script = "import sys; from lumen_id.cli import main; assert not main(); print(*sys.modules)"
    main(command.split())  # compiling needs more
    loaded = set(python(script, *command.split(), check=True).stdout.splitlines()[-1].split())
    assert "xarray" in loaded
    assert not loaded & {"torch", "matplotlib", "sklearn", "pint", *also_unwanted}
