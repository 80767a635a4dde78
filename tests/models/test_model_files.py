import errno
import os

import h5netcdf
import pytest
import xarray as xr

from lumen_id import LumenError, load_model


@pytest.fixture
def path(heater, tmp_path):
    heater.model("linear").save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


def test_plain_xarray_opens_a_model_file(path):
    with xr.open_dataset(path, engine="h5netcdf") as stored:
        assert stored.attrs["lumen_id_format"] == 1
        assert "f" in stored


def test_a_newer_file_asks_for_an_upgrade(path):
    with h5netcdf.File(path, "a") as file:
        file.attrs["lumen_id_format"] = 99
    with pytest.raises(LumenError, match=r"model\.nc has model format 99.*Upgrade"):
        load_model(path)


def test_a_cut_or_altered_file_is_called_damaged(heater, path):
    whole = path.read_bytes()
    at = whole.index(heater.model("linear").weights.f.tobytes())
    for broken in (whole[: len(whole) // 2], b"", whole[:at] + b"garbage!" + whole[at + 8 :]):
        path.write_bytes(broken)
        with pytest.raises(LumenError, match=r"model\.nc is damaged"):
            load_model(path)


def test_runs_in_place_of_a_model_are_named(heater, tmp_path):
    heater.runs([0]).save(tmp_path / "runs.nc")
    with pytest.raises(LumenError, match="order of the arguments"):
        load_model(tmp_path / "runs.nc")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(heater, path, monkeypatch, failure):
    def fail(*arguments, **options):
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((LumenError, KeyboardInterrupt)):
        heater.model("neural").save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
