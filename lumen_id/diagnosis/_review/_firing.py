"""One firing, as every part of the review needs it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import Phase, check_sample_time, describe, sample_time
from lumen_id.datasets.internal import (
    Firing,
    PhaseNames,
    automatic_phases,
    convert,
    matching,
    named_phases,
    numeric_channels,
    time_of,
)
from lumen_id.diagnosis._review._result import Metric
from lumen_id.diagnosis._sequences._samples import Samples, cleaned


class LoggedFiring:
    """A run with its phases, and its channels under the names and in the ``units`` of the firing under review.

    Attributes:
        burn: Its commands' moves, its lead channel and its burns.
        spellings: The log's own name of each channel.
        automatic, phases: The phases that those show, and the ones in use, which the user may have named.
        values: Samples by ``commands`` and then ``sensors``, without lone spikes and routine gaps.
    """

    def __init__(
        self, run: xr.Dataset, names: PhaseNames, units: Mapping[str, str], lead: str | None
    ) -> None:
        self.run, self.name, self.time, self.dt = run, str(run.attrs["name"]), time_of(run), sample_time(run)
        check_sample_time(run, self.dt)
        commands, sensors = numeric_channels(run, "command"), numeric_channels(run, "sensor")
        common = {own: _common_name(run, own, list(units)) for own in commands + sensors}
        self.spellings = {name: own for own, name in common.items()}
        self.units = {
            name: units.get(name) or run.variables[own].attrs.get("units", "") for own, name in common.items()
        }
        self.commands, self.sensors = [common[own] for own in commands], [common[own] for own in sensors]
        self.channels = self.commands + self.sensors
        if not self.sensors:
            raise LumenError(
                f"There is no sensor in {describe(run)}. Give its channels' roles in a channel map."
            )
        self.burn = Firing.of(run, lead)
        self.lead = common.get(self.burn.lead, self.burn.lead)
        self.automatic, self._named = automatic_phases(run, self.burn), named_phases(run, names)
        self.phases = self._named or self.automatic
        self.metrics: list[Metric] | None = None  # once they have been measured

    def raw(self, name: str) -> np.ndarray:
        """A channel as it was logged."""
        variable = self.run.variables[self.spellings[name]]
        what = f"Channel '{name}' of {describe(self.run)}"
        return convert(
            np.asarray(variable.values, float), variable.attrs.get("units", ""), self.units[name], what
        )

    @cached_property
    def values(self) -> np.ndarray:
        return cleaned(np.array([self.raw(name) for name in self.channels]).T, len(self.commands), copy=False)

    def column(self, name: str) -> np.ndarray:
        return self.values[:, self.channels.index(name)]

    def samples(self, channels: Sequence[str]) -> Samples:
        """These channels, for a family. One that the log lacks is missing throughout."""
        values, absent = self.values, np.full(len(self.time), np.nan)
        if list(channels) != self.channels:
            values = np.array([self.column(name) if name in self.channels else absent for name in channels]).T
        return Samples(values, self.dt, {phase.name: phase.samples.start * self.dt for phase in self._named})

    def at(self, sample: int) -> float:
        """The time of a sample, or of the one after the last."""
        last = min(sample, len(self.time) - 1)
        return round(float(self.time[last] + (sample - last) * self.dt), 9)

    def phase_at(self, time: float) -> Phase:
        return next((phase for phase in self.phases if time < phase.end_s - self.dt / 2), self.phases[-1])

    @cached_property
    def active(self) -> np.ndarray:
        """Whether each sample lies outside the idle phases."""
        active = np.zeros(len(self.time), bool)
        for phase in self.automatic:
            active[phase.samples] = phase.kind != "idle"
        return active


def _common_name(run: xr.Dataset, own: str, known: list[str]) -> str:
    """The known name that a channel's means, unless another of the run's channels has it."""
    return next((name for name in matching(own, known) if name == own or name not in run), own)
