"""An extended Kalman filter over a model's state, its health factors and an offset per output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import entry_point
from lumen_id._errors import DivergenceError, LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id.datasets.internal import matching
from lumen_id.estimators._filter import _glr, _step
from lumen_id.estimators._filter._bank import HORIZON, Bank, Event, health_hypotheses
from lumen_id.estimators._filter._ekf import extrapolate
from lumen_id.estimators._filter._gate import Gate
from lumen_id.estimators._filter._generic import GenericFactors, position_sensors
from lumen_id.estimators._filter._noise import Noise, default_noise
from lumen_id.estimators._filter._records import Ekf
from lumen_id.estimators._filter._start import follow_transient, start
from lumen_id.models import Channel, Channels, Model
from lumen_id.models.internal import as_model

FACTORS = ("auto", "health", "effectiveness", "generic", "none")
_PATIENCE = 12  # samples for which the evidence for a jump must stand
_KEPT_JUMPS = 100
_FURTHEST = 100.0  # scales: no factor starts further from nominal, or with a larger standard deviation

Initial = Mapping[str, float | tuple[float, float]]


@dataclass(frozen=True)
class Jump:
    """A sudden change of health that began at sample ``onset`` and was confirmed at sample ``found``.

    ``sizes`` holds the change of each factor by then, and ``shares`` the belief that it was that factor.
    """

    onset: int
    found: int
    sizes: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True)
class Trace:
    """What a `Filter` held after each sample of a run. Arrays are samples by channels.

    ``verdicts`` is 0 where a reading was used, and ``command_gaps`` is 0 where a command was.
    """

    state: np.ndarray
    offsets: np.ndarray
    outputs: np.ndarray
    innovations: np.ndarray
    whitened: np.ndarray
    health: np.ndarray
    health_std: np.ndarray
    verdicts: np.ndarray
    command_gaps: np.ndarray
    jumps: tuple[Jump, ...]


def with_factors(model: Model, factors: str, positions: Sequence[str] | None = None) -> Model:
    """The model whose health inputs are the ``factors`` to track."""
    check_choice("choice of factors", factors, FACTORS)
    if factors == "health" and not model.ports.health:
        raise LumenError("This model has no health inputs. Fit it with --health, or track generic factors.")
    if factors in ("health", "none") or (factors == "auto" and model.ports.health):
        return model
    positions = list(position_sensors(model.ports).values()) if positions is None else positions
    return GenericFactors(model, gains=factors != "effectiveness", positions=positions)


def _initial(factor: Channel, value: Any, usual: float) -> tuple[float, float]:
    """A factor's mean and variance at the start. ``usual`` is its standard deviation if none is given."""
    try:
        mean, deviation = (value, None) if np.ndim(value) == 0 else value
        mean, deviation = float(mean), usual if deviation is None else float(deviation)
    except (TypeError, ValueError):
        mean = deviation = np.nan
    reach = max(_FURTHEST * factor.scale, usual)
    if not (abs(mean - factor.nominal) <= reach and 0 <= deviation <= reach):
        raise LumenError(
            f"'{factor.name}' cannot start from {value!r:.60}. Give a value in the units of its nominal one, "
            f"{factor.nominal:g}, or a pair of that and its standard deviation."
        )
    return mean, deviation**2


def _part(name: str, text: str) -> Any:
    return property(lambda self: getattr(self.ekf.report, name).copy(), doc=text)


class Filter:
    """Estimates a plant's state and health, one sample at a time.

    Slow ageing is followed as a trend in each factor. A jump is recognised by its trace in the innovations,
    and corrects the estimate at once. Arrays are in the order and units of the model's channels.

    Args:
        factors: What to track. ``"health"`` is the model's health inputs, ``"effectiveness"`` a factor on
            each command, ``"generic"`` those and each sensor's gain, and ``"none"`` the offsets alone.
            ``"auto"`` is health if the model has any, and otherwise generic.
        noise: Noise levels for `model`. The default follows from the fit.
        jumps: Whether to look for jumps in the factors.
        glitches: Whether to leave out readings that depart for a few samples only, and those of a frozen
            sensor. Without this and ``jumps``, it is a plain extended filter.
        feedback: Whether `step` is given the previous commands, as in a control loop, and not those that a
            log holds in the same row as the measurements.
        initial: The value of any factors at the start, by name, or pairs of a mean and a standard deviation.

    Attributes:
        model: The model that `state` and `health` belong to. With generic factors it wraps the one given.
        jumps: The last jumps found.
        waiting: Whether some command has had no value yet. Until all have, readings are not used.
        waited: How many samples were passed over for that reason, or because the first readings were bad.
    """

    def __init__(
        self,
        model: Model | PathLike,
        *,
        factors: str = "auto",
        noise: Noise | None = None,
        jumps: bool = True,
        glitches: bool = True,
        feedback: bool = False,
        initial: Initial | None = None,
    ) -> None:
        self.model = with_factors(as_model(model), factors)
        self.noise = default_noise(self.model) if noise is None else noise
        if not isinstance(self.noise, Noise):
            raise LumenError(
                f"The noise levels must come from default_noise or tune_noise, not be {noise!r:.60}."
            )
        self.noise.check(self.model)
        self.ekf = ekf = Ekf(self.model, self.noise, estimate_health=factors != "none", feedback=feedback)
        # Without a test for jumps, a stuck plant is for the caller to tell from a frozen sensor.
        self.gate = Gate(ekf, glitches=glitches, questions_repeats=jumps)
        self.jumps: list[Jump] = []
        self.waiting, self.waited, self._running = False, 0, False
        self._known = np.empty(0)  # while it waits, the last value of each command
        self.start_from(initial)
        hypotheses = health_hypotheses(self.model.ports, ekf.n_rates) if jumps and ekf.n_factors else []
        self._load(Bank(ekf, hypotheses, _PATIENCE, HORIZON, (np.empty(0), np.empty((0, 2)))))

    state = _part("state", "The model's delay-augmented state at the time of the last measurements.")
    offsets = _part("offsets", "What each sensor reads beyond the model's output.")
    outputs = _part("outputs", "Each reading without its noise.")
    innovations = _part("innovations", "Each reading less its prediction.")
    whitened = _part("whitened", "The innovations, made independent and of unit variance. NaN if unused.")
    health = _part("health", "The model's health inputs.")
    health_std = _part("health_std", "Their standard deviations.")
    health_covariance = _part("health_covariance", "Their covariance.")

    @property
    def health_rate(self) -> np.ndarray:
        """The trend of each factor, per second."""
        ekf, rates = self.ekf, np.zeros(len(self.model.ports.health))
        rates[: ekf.n_rates] = (ekf.state.mean + ekf.state.correction)[ekf.rates :][: ekf.n_rates]
        return rates / self.model.ports.dt

    def reset(self) -> None:
        """Start a new run."""
        self.ekf.reset()
        for record in (self.gate.state, self.bank.state, self.bank.scratch):
            record.clear()
        self.jumps, self.waiting, self.waited, self._running = [], False, 0, False

    def step(self, commands: ArrayLike, measurements: ArrayLike) -> None:
        """Take in one sample. A bad measurement is left out, and a bad command counts as unknown."""
        sample = self.ekf.sample
        try:
            fits = len(commands) == len(sample.commands) and len(measurements) == len(sample.readings)  # type: ignore[arg-type]
            if fits:
                sample.commands[:], sample.readings[:] = commands, measurements
        except (TypeError, ValueError):
            fits = False
        if not fits:
            given, measured = self._checked(np.atleast_1d(commands)[None], np.atleast_1d(measurements)[None])
            sample.commands[: given.size], sample.readings[:] = given, measured
        if not self._running:
            self._begin()
        _, request = self._step()
        if request:
            self._attend(request)

    def run(self, commands: ArrayLike, measurements: ArrayLike) -> Trace:
        """Start a new run and `step` through it. With no factors, health may follow the commands."""
        given, measured = self._checked(commands, measurements)
        self.reset()
        report = self.ekf.report
        reports, jumps, k = np.empty((len(given), len(report.values))), [], 0
        while k < len(given):
            if self._running:
                k, request = self._run(given, measured, reports, k)
                self._attend(request)
                jumps += self.jumps[-1:] if request == _step.EVENT else []
            else:
                self.step(given[k], measured[k])
            reports[k : k + 1] = report.values
            k += 1
        parts = report.split(reports)
        parts |= {name: parts[name].astype(np.int32) for name in ("verdicts", "command_gaps")}
        return Trace(**parts, jumps=tuple(jumps))

    def start_from(self, initial: Initial | None) -> None:
        """Replace ``initial`` for the runs that follow."""
        factors = Channels(self.model.ports.health[: self.ekf.n_factors])
        names, means, variances = factors.names, self.ekf.noise.health_mean, self.ekf.noise.health_start
        means[:], variances[:] = factors.array("nominal"), self.noise.health_start[: len(factors)]
        if not isinstance(initial, Mapping | None):
            raise LumenError(f"Give initial health by name, as in {{'eta': 0.9}}, not as {initial!r:.60}.")
        for name, value in (initial or {}).items():
            check_choice("health factor", name := next(iter(matching(str(name), names)), name), names)
            i = names.index(name)
            means[i], variances[i] = _initial(factors[i], value, float(np.sqrt(variances[i])))

    def _load(self, bank: Bank) -> None:
        """Test the hypotheses of ``bank``. All compiled code is loaded now, so that no step has to wait for it."""
        self.bank, records = bank, (self.ekf, self.gate, bank)
        in_place = (*np.empty((3, 1, 0)), 0)  # a run of one sample, with nothing to copy in or out
        self._run = partial(entry_point(_step.run, *records, *in_place), *records)
        self._step = partial(self._run, *in_place)
        self._set_prior = entry_point(start, self.ekf, self.gate)
        self._forget = entry_point(_glr.forget, bank, self.ekf)
        entry_point(extrapolate, self.ekf)  # for `_adopt`

    def _begin(self) -> None:
        """Start from this sample. Readings say nothing about a plant whose commands are not known."""
        given = self.ekf.sample.commands
        possible = self.gate.possible_commands.contains(given)
        commands = np.where(possible, given, self._known if self.waiting else np.nan)
        if self.waiting:
            self._clear()
        self.waiting = bool(np.isnan(commands).any())
        if self.waiting:
            self.waited, self._known, self.ekf.adjustments.usable[:] = self.waited + 1, commands, False
        self._start_under(commands)

    def _start_under(self, commands: np.ndarray) -> None:
        """Set the prior for these commands, which stand in for any of this sample's that are not known."""
        self.ekf.sample.inputs[:], self._running = commands, not self.waiting
        self._set_prior(self.ekf, self.gate)
        if self.ekf.feedback:  # a controller acts on the very first estimates
            follow_transient(self.ekf)
        self._forget(self.bank, self.ekf)

    def _clear(self) -> None:
        """Forget all but the present sample, and for how long each command has been unknown."""
        sample = self.ekf.sample
        kept = sample.commands.copy(), sample.readings.copy(), sample.command_gaps.copy()
        self.ekf.reset()
        self.gate.state.clear()
        sample.commands[:], sample.readings[:], sample.command_gaps[:] = kept

    def _start_again(self) -> None:
        """The readings left the estimate as soon as it was made, and for good. So the first ones were bad."""
        sample, gate = self.ekf.sample, self.gate.state
        commands, accepted = sample.inputs.copy(), gate.accepted.copy()
        self.waited += self.ekf.state.samples - 1
        self._clear()
        sample.command_gaps[:] = np.maximum(sample.command_gaps - 1, 0)  # this sample is taken in again
        gate.accepted[:], gate.restarted = accepted, True
        self._start_under(commands)
        self._step()

    def _attend(self, request: int) -> None:
        now = self.waited + self.ekf.state.samples - 1
        if request == _step.FALSE_START:
            self._start_again()
        elif request == _step.DIVERGED:
            raise DivergenceError(
                f"The filter diverged {now * self.model.ports.dt:g} s after its start. Check that the "
                "commands are in the model's units and near its training range."
            )
        elif request == _step.EVENT:
            bank, tests, count = self.bank, self.bank.state, self.ekf.n_factors
            ages, probabilities = tests.age[tests.best], tests.probabilities
            changes = np.where(bank.events == Event.RAMP, ages, 1) * tests.sizes
            sizes, shares = (np.bincount(bank.indices, probabilities * part, count) for part in (changes, 1))
            jump = Jump(now - int(ages[probabilities.argmax()]), now, sizes, shares)
            self.jumps = [*self.jumps, jump][-_KEPT_JUMPS:]
            self._adopt(probabilities)

    def _adopt(self, probabilities: np.ndarray) -> None:
        _glr.adopt(self.bank, self.ekf, probabilities)
        self.gate.state.kept = 0  # no rewind may undo this

    def _checked(self, commands: ArrayLike, measurements: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        ports = self.model.ports
        wanted = (
            f"The filter takes the commands {', '.join(ports.commands.names) or '(none)'} and the "
            f"measurements {', '.join(ports.outputs.names)}, as numbers in that order"
        )
        try:
            given, measured = (np.array(values, np.float64, order="C") for values in (commands, measurements))
        except (TypeError, ValueError) as error:
            raise LumenError(f"{wanted}: {error}.") from error
        given, measured = (values[:, None] if values.ndim == 1 else values for values in (given, measured))
        widths = (len(ports.commands),), (len(self.ekf.delays),)
        if given.shape[1:] not in widths or measured.shape != (len(given), len(ports.outputs)):
            raise LumenError(f"{wanted}, but was given shapes {given.shape} and {measured.shape}.")
        return given, measured

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_run", "_step", "_set_prior", "_forget"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load(self.bank)
