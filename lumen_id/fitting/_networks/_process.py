"""Low-order process models: a gain, one or two poles and a dead time for each pair of input and output."""

from dataclasses import replace

import numpy as np
from scipy import fft
from scipy.signal import lfilter

from lumen_id._errors import LumenError
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._checks._delays import shared_delays
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._structure import linear_weights
from lumen_id.fitting._optimiser._estimate import BOX_JENKINS, FREE_RUN, Structure
from lumen_id.fitting._optimiser._optimiser import LOOSE
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._search import CandidateKind, Search, as_given
from lumen_id.models import Kernel, Network, Ports, ProcessModel
from lumen_id.models.internal import MAX_DELAY, Weights, network_kernel

_GAIN, _LAG, _DELAY, _DAMPING = range(4)  # a pair's parameters. The lag and the damping are logarithms
_SPREADS = (3.0, 2.0, 3.0, 1.0)  # of their priors
_FASTEST, _RUN_LENGTHS = 0.05, 3  # bounds on a lag: in samples, and in lengths of a run
_DAMPINGS = (0.005, 20.0)
_MAX_ORDER, _NAMED_ORDER = 24, 100  # with the delay lines: in a race of all families, and of this one
_SLACK = 2  # samples that a dead time may move beyond its first estimate
_SAMPLES, _LAGS, _SWEEPS, _REACH = 8000, 12, 2, 4  # of the search for a start. It reaches this part of a run
_DIFFERENCING = 0.95  # the pole of the disturbance that a Box-Jenkins start assumes
_EVIDENCE = 25.0  # the F statistic from which a pair's dead time counts
_SECOND_LAG, _FIRST_DAMPING = 0.3, 1.2  # of a start with two poles. The former is a share of the first lag
_SHARE = 0.05  # of the budget


class ProcessStructure(Structure):
    """``K exp(-θs) / (Ts + 1)``, or ``K exp(-θs) / (T²s²/4ζ² + Ts + 1)``, for each pair, and each output's offset.

    ``lines`` are the lengths of the inputs' delay lines, which hold what the channels' dead times leave of θ.
    """

    def __init__(self, pairs: np.ndarray, lines: np.ndarray, length: int, family: type[Network]) -> None:
        self.shape, self.lines, self.family, self.poles = pairs.shape, lines, family, len(pairs) - 2
        centre, offsets = pairs.copy(), np.zeros(pairs.shape[1])
        centre[_GAIN] = 0.0
        spreads = np.broadcast_to(np.reshape(_SPREADS[: len(pairs)], (-1, 1, 1)), pairs.shape)
        super().__init__(np.r_[centre.ravel(), offsets], np.r_[spreads.ravel(), offsets + 10.0] ** -2)
        (low, _), (high, _), (free, _) = map(self._split, (self.low, self.high, self.free))
        low[_LAG], high[_LAG] = np.log([_FASTEST, _RUN_LENGTHS * length])
        low[_DELAY], high[_DELAY], free[_DELAY] = 0.0, lines, lines > 0
        low[_DAMPING:], high[_DAMPING:] = np.log(_DAMPINGS)

    def _split(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return parameters[: -self.shape[1]].reshape(self.shape), parameters[-self.shape[1] :]

    def weights(self, parameters: np.ndarray) -> Weights:
        """The states are each pair's level, with two poles its rate, and then the delay lines."""
        (pairs, offsets), (_, p, m) = self._split(parameters), self.shape
        level, first = np.arange(p * m), self.poles * p * m
        n, (outputs, inputs), ends = (
            first + self.lines.sum(),
            np.divmod(level, m),
            first + self.lines.cumsum(),
        )
        f, h, lag = np.zeros((n, n + m + 1)), np.zeros((p, n + m + 1)), np.exp(pairs[_LAG].ravel())
        late, heads = np.arange(first, n), (ends - self.lines)[self.lines > 0]
        f[late, late - 1] = 1.0
        f[heads], f[heads, n + np.flatnonzero(self.lines)] = 0.0, 1.0
        whole = np.minimum(pairs[_DELAY].ravel().astype(int), np.maximum(self.lines[inputs] - 1, 0))
        part, before = (
            (pairs[_DELAY].ravel() - whole) * (self.lines[inputs] > 0),
            (ends - self.lines)[inputs] + whole,
        )
        miss = np.zeros((p * m, n + m + 1))  # the delayed input less the level
        miss[level, np.where(whole, before - 1, n + inputs)], miss[level, level] = 1 - part, -1.0
        miss[level, np.minimum(before, n)] += part
        if self.poles == 1:
            f[level] = -np.expm1(-1 / lag)[:, None] * miss
        else:
            damping = np.exp(pairs[_DAMPING].ravel())
            frequency, root = 2 * damping / lag, np.sqrt(damping**2 - 1 + 0j)
            pull = (np.expm1(-frequency * (damping + root)) * np.expm1(-frequency * (damping - root))).real
            f[level] = pull[:, None] * miss
            f[level, level + p * m] = np.exp(-2 * damping * frequency) / (1 + lag)
            f[level + p * m] = f[level] * (1 + lag)[:, None]
        f[level, level] += 1.0
        h[outputs, level], h[:, -1] = pairs[_GAIN].ravel(), offsets
        return linear_weights(f, h)

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return network_kernel(self.weights(parameters))

    def model(self, parameters: np.ndarray, ports: Ports) -> Network:
        return self.family(ports, self.weights(parameters))

    def model_change(self, parameters: np.ndarray, change: np.ndarray) -> np.ndarray:
        ends = [self.weights(parameters + step * change).flatten() for step in (1e-6, -1e-6)]
        return np.subtract(*ends) / 2e-6

    def describe(self) -> str:
        return f"{('first', 'second')[self.poles - 1]}-order process model"


def _grid_search(training: Training, pole: float, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's best gain, lag and dead time on a grid, by backfitting, and whether that stands clear of chance.

    Signals are whitened for a disturbance with this ``pole``. Dead times that are not NaN in ``fixed`` stay.
    """
    ports, length = training.ports, training.typical_length
    segments = [s.piece(slice(0, _SAMPLES)) for s in training.segments]
    segments = segments[: 1 + np.searchsorted(np.cumsum(list(map(len, segments))), _SAMPLES)]
    lags, reach = np.geomspace(0.5, length / 3, _LAGS), min(MAX_DELAY, length // _REACH)
    responses, targets = [], []
    for segment in segments:
        moves = np.pad(segment.inputs - segment.inputs[0], ((reach, 0), (0, 0))).T.astype(np.float64)
        lagged = np.array([lfilter([0, 1 - a], [1, -a], moves) for a in np.exp(-1 / lags)])
        responses.append(lfilter([1, -pole], [1], lagged) + (1 - pole) * segment.inputs[0, :, None])
        seen = np.where((segment.part == TRAIN)[:, None], segment.outputs, np.nan).astype(np.float64)
        targets.append(np.pad(seen[1:] - pole * seen[:-1], ((reach + 1, 0), (0, 0)), constant_values=np.nan))
    response, target = np.concatenate(responses, axis=2), np.concatenate(targets).T
    size = fft.next_fast_len(response.shape[2] + reach, real=True)
    plain, squared = (fft.rfft(values, size).conj() for values in (response, response**2))
    pairs = np.zeros((3, len(target), len(ports.inputs)))
    evidence = np.zeros(pairs.shape[1:])
    for j, measured in enumerate(target):
        known, explained = np.isfinite(measured), np.zeros((len(ports.inputs), len(measured)))
        mask, count = fft.rfft(known.astype(np.float64), size), max(known.sum(), 1)
        sums, squares = (fft.irfft(mask * values, size)[..., : reach + 1] for values in (plain, squared))
        energy = np.maximum(squares - sums**2 / count, 0) + 1e-9 * count
        for i in np.tile(np.arange(len(explained)), _SWEEPS if len(explained) > 1 else 1):
            left = np.where(known, measured - explained.sum(axis=0) + explained[i], 0.0)
            left -= known * left.sum() / count
            products = fft.irfft(fft.rfft(left, size) * plain[:, i], size)[:, : reach + 1]
            worth = products**2 / energy[:, i]
            if np.isfinite(fixed[j, i]):
                worth[:, np.arange(reach + 1) != min(fixed[j, i], reach)] = -1.0
            best = lag, delay = np.unravel_index(worth.argmax(), worth.shape)
            gain = products[best] / energy[:, i][best]
            explained[i], pairs[:, j, i] = (
                gain * np.roll(response[lag, i], delay),
                (gain, np.log(lags[lag]), delay),
            )
            evidence[j, i] = worth[best]
        left = np.where(known, measured - explained.sum(axis=0), 0.0)
        left -= known * left.sum() / count
        correlation = np.clip(left[1:] @ left[:-1] / (left @ left + 1e-30), 0, 1)
        evidence[j] *= max(count * (1 - correlation) / (1 + correlation), 1) / (left @ left + 1e-30)
    return pairs, evidence > _EVIDENCE


def _start(search: Search, training: Training, pairs: np.ndarray, criterion: str) -> Candidate | None:
    """``pairs`` have whole dead times, of which the ports of ``training`` hold a part."""
    ports, pairs = training.ports, pairs.copy()
    pairs[_DELAY] = (pairs[_DELAY] - ports.inputs.delays - ports.outputs.delays[:, None]).clip(0)
    lines = (pairs[_DELAY].max(axis=0).astype(int) + _SLACK) * (
        np.arange(len(ports.inputs)) < len(ports.commands)
    )
    room = (_NAMED_ORDER if search.family == "process" else _MAX_ORDER) - (len(pairs) - 2) * pairs[0].size
    if room < 0:
        return None
    while lines.sum() > room:
        lines[lines.argmax()] -= 1
    pairs[_DELAY] = np.minimum(pairs[_DELAY], lines)
    family = Network if search.family == "linear" else ProcessModel
    structure = ProcessStructure(pairs, lines, training.typical_length, family)
    parameters = np.r_[pairs.ravel(), np.zeros(len(ports.outputs))].clip(structure.low, structure.high)
    start = Candidate.start(structure, parameters, training)
    return with_initial_states(replace(start, estimate=start.estimate.with_criterion(criterion)))


def process_models(search: Search) -> list[Candidate]:
    """One pole and two, by free run and as Box-Jenkins models, with the sample's dead times and with their own."""
    sample, ports, starts = search.sample, search.sample.ports, []
    named = search.family == "process"
    if not named and (search.order or search.hidden):
        return []
    if len(ports.inputs) * len(ports.outputs) > (_NAMED_ORDER if named else _MAX_ORDER):
        return []
    stated, first = search.stated, ports.inputs.delays + ports.outputs.delays[:, None]
    fixed = np.where(np.arange(len(ports.inputs)) < len(ports.commands), np.nan, first)
    for criterion, pole in ((FREE_RUN, 0.0), (BOX_JENKINS, _DIFFERENCING)):
        pairs, clear = _grid_search(sample, pole, fixed)
        pairs[_DELAY] = np.where(clear, pairs[_DELAY], first)
        # One pole takes part of a second one for dead time, and so gives an upper bound.
        likely = pairs[_DELAY] - _SECOND_LAG * np.minimum(np.exp(pairs[_LAG]), pairs[_DELAY]) * clear
        least = np.where(clear & (np.abs(likely - first) > _SLACK), likely - _SLACK, first)
        delays = shared_delays(ports, least[:, : len(ports.commands)], stated)
        training = sample if np.array_equal(least, first) else sample.with_delays(delays).with_known_past()
        second = np.concatenate([pairs, np.full_like(pairs[:1], np.log(_FIRST_DAMPING))])
        second[_DELAY] = likely
        wanted = [own for own in (pairs, second) if search.order in (None, len(own) - 2)]
        starts += [start for own in wanted if (start := _start(search, training, own, criterion))]
    return (
        search.trainer.train(starts, search.trainer.effort.iterations // 3, LOOSE, share=_SHARE)
        if starts
        else []
    )


def _named(search: Search) -> list[Candidate]:
    if not (models := search.once(process_models)):
        raise LumenError(
            f"A process model has an order of 1 or 2, for each of at most {_NAMED_ORDER} pairs of input and output. "
            "Leave out --order, or fit the outputs in groups."
        )
    return models


PROCESS = CandidateKind(lambda search: search.once(process_models), as_given)
CANDIDATES = [CandidateKind(_named, as_given)]
