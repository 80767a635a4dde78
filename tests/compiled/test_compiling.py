"""The cache of compiled code, and tests for NaN in compiled code."""

import gc
import importlib
import inspect
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.extending import is_jitted

import lumen_id
from lumen_id._compiled import finite, jit
from lumen_id.models import StepFunction

CALLER = """from lumen_id._compiled._jit import jit
from lumen_id._probe_callee import callee

@jit
def caller():
    return callee() + 1
"""
CALLEE = """from lumen_id._compiled._jit import jit
from lumen_id._probe_constant import VALUE

@jit
def callee():
    return VALUE
"""


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "lumen_id"
    shutil.copytree(Path(lumen_id.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in {"caller": CALLER, "callee": CALLEE, "constant": "VALUE = 1\n"}.items():
        (copy / f"_probe_{name}.py").write_text(text)
    return copy


def call(package, before=""):
    """The probe's value in a new process, and whether its code came from the cache."""
    script = (
        f"from lumen_id._probe_caller import caller\n{before}\nprint(caller(), len(caller.stats.cache_hits))"
    )
    places = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", script]
    result = subprocess.run(command, cwd=package.parent, env=places, capture_output=True, text=True)
    assert not result.stderr
    return tuple(map(int, result.stdout.split()))


def test_a_change_in_another_file_runs_the_new_code(package):
    assert [call(package), call(package)] == [(2, 0), (2, 1)]
    (package / "_probe_constant.py").write_text("VALUE = 100\n")
    assert call(package) == (101, 0)


def test_a_full_disk_neither_stops_a_call_nor_leaves_old_code_in_force(package):
    call(package)
    (package / "_probe_constant.py").write_text("VALUE = 100\n")
    full = (
        "from numba.core.caching import IndexDataCacheFile\n"
        "def fail(*_): raise OSError(28, 'No space left on device')\n"
        "IndexDataCacheFile._save_data = fail"
    )
    assert [call(package, full), call(package)] == [(101, 0), (101, 0)]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_file_that_is_cut_short_is_made_again(package, suffix):
    call(package)
    for file in package.rglob(f"*.{suffix}"):
        file.write_bytes(b"")
    assert [call(package), call(package)] == [(2, 0), (2, 1)]


def test_a_new_caller_takes_its_helper_from_the_cache(package):
    call(package)
    for file in package.rglob("_probe_caller.*.nb?"):
        file.unlink()
    untranslatable = "from lumen_id._probe_callee import callee\ncallee._translate = None"
    assert call(package, untranslatable) == (2, 0)


@jit
def _doubled(value):
    return 2 * value


@jit
def _quadrupled(value):
    return _doubled(_doubled(value))


def test_a_helper_gets_machine_code_of_its_own_only_when_python_calls_it():
    assert _quadrupled(1.5) == 6 and not _doubled.signatures
    assert _doubled(1.5) == 3 and gc.isenabled()


@jit
def _difference_is_finite(a, b):
    return finite(a - b)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e308, 0.0])
def test_finite_survives_fast_math(value):
    assert _difference_is_finite(value, 1.0) == np.isfinite(value)


def test_no_compiled_function_uses_a_test_that_fast_math_defeats():
    functions = set()
    for module in pkgutil.walk_packages(lumen_id.__path__, "lumen_id."):
        for value in vars(importlib.import_module(module.name)).values():
            if is_jitted(value):
                functions.add(value.py_func)
            elif isinstance(value, StepFunction):
                functions.add(inspect.getattr_static(value, "_function"))
    assert len(functions) > 100
    assert not [f.__qualname__ for f in functions if {"isfinite", "isinf"} & set(f.__code__.co_names)]
