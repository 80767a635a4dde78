"""A panel at work in one run: its charts, which sensor they point to, and why."""

import numpy as np

from lumen_id.diagnosis._panel import _envelope
from lumen_id.diagnosis._panel._blame import Blame, match
from lumen_id.diagnosis._panel._charts import Charts, update
from lumen_id.diagnosis._panel._features import Features, describe
from lumen_id.diagnosis._panel._panel import Panel

BEYOND_DOUBT = 2.0  # outside the healthy conditions, a limit is at least this many times as wide
# A sensor's prediction may err there by this many standard deviations, and that much more for each scale beyond.
_EXTRAPOLATION, _PER_SCALE = 0.5, 2.0
# A drifting sensor has drifted if it begins so many standard deviations beyond its range. It has failed instead if
# it is off by this share of its usual reading, and by so many standard deviations.
_DRIFTED, _FAILED, _FAR = 1.0, 0.75, 20.0
_BETWEEN = 3.0  # the factor on the limits between the operating points of the healthy data
_CONTRIBUTES = 0.5  # of the largest sensor's statistic


class PanelWatch:
    def __init__(self, panel: Panel) -> None:
        self.panel, self.position, self.charts = (
            panel,
            _envelope.Position(panel.envelope),
            Charts(panel.limits),
        )
        self._streams = [detector.stream() for detector in panel.detectors.values()]
        self._sensors, width = panel.sensors, len(panel.signals.inputs) + len(panel.signals.outputs)
        self._starts = np.searchsorted(panel.limits.detectors, np.arange(len(self._streams)))
        # The part of a residual's healthy size that the distance from the healthy data does not add to.
        spread = panel.limits.spread
        self._usual_size = spread[:, _envelope.CONSTANT] + panel.envelope.usual * spread[:, _envelope.NOVELTY]
        self._blame, self._residuals = Blame(panel), np.empty((1, len(self._sensors)))
        self.features = Features(len(self._sensors), panel.scaling)
        # Load the compiled code now, so that no step has to wait for it.
        self.reset()
        self.step(np.zeros(width), described=True)
        self.blame()
        self.reset()

    def reset(self) -> None:
        for record in (self.position, self.charts, self.features):
            record.clear()
        for stream in self._streams:
            stream.reset()
        self._age, self._tares, self.drifted = 0, np.zeros(self.panel.scaling.shape[1]), ""
        self._untared = np.flatnonzero(np.isfinite(self.panel.drifts[0])).tolist()

    @property
    def cold_start(self) -> float:
        """The score that the last sample may have, only because the signals' past before the run is not known."""
        scores = self.panel.cold_start
        return scores.item(self._age - 1) if 0 < self._age <= len(scores) else 0.0

    def step(self, row: np.ndarray, *, described: bool, residuals: np.ndarray | None = None) -> float:
        """Take in the inputs and outputs of a sample, and return the score. ``described`` updates the features."""
        _envelope.step(self.position, row)
        self._age += 1
        if self._untared:
            self._tare(row)
        logged, row = row, row - self._tares if self.drifted else row
        if self._streams:
            if residuals is None:
                rows = row[None]
                residuals = np.concatenate([s.advance(rows) for s in self._streams], 1, self._residuals)[0]
            update(self.charts, residuals, self.position.terms)
        if described:
            describe(self.features, self.charts, logged)
        return self.charts.score

    def _tare(self, row: np.ndarray) -> None:
        """A drifting sensor that begins beyond its healthy range is tested on its changes from there."""
        (low, high), p = self.panel.drifts, len(self.panel.signals.inputs)
        for j in [j for j in self._untared if np.isfinite(row[p + j])]:
            self._untared.remove(j)
            centre, deviation = self.panel.scaling[:, p + j]
            offset, beyond = row[p + j] - centre, max(low[j] - row[p + j], row[p + j] - high[j])
            if beyond > _DRIFTED * deviation and abs(offset) < max(_FAILED * abs(centre), _FAR * deviation):
                self._tares[p + j], self.drifted = offset, self.panel.signals.outputs[j]

    def score_outside(self) -> float:
        """The score of the last sample alone, against limits that allow for the errors of extrapolation.

        Between the healthy operating points, the charts count too.
        """
        charts, terms = self.charts, self.position.terms
        sizes, allowance = charts.spread @ terms, _EXTRAPOLATION * (1 + _PER_SCALE * self.position.excess)
        near = charts.spread[:, _envelope.ACTIVITY :] @ terms[_envelope.ACTIVITY :] + self._usual_size
        limits = BEYOND_DOUBT * charts.limits[0] * near + allowance * self.panel.sensitivities
        alone = float(np.max(np.abs(charts.averages[0]) * sizes / limits, initial=0.0))
        return max(alone, self.charts.score / _BETWEEN) if self.position.between else alone

    def blame(self) -> Blame:
        """Which sensor the last sample points to. The next call overwrites it."""
        match(self._blame, self.charts)
        return self._blame

    def contributions(self, most: int) -> list[tuple[int, float, float]]:
        """The sensors that are furthest out on that chart, each with what was measured and what was expected."""
        charts, found = self.charts, []
        sizes = np.abs(charts.averages[charts.chart]) / charts.limits[charts.chart] * (self._sensors >= 0)
        large = np.flatnonzero(sizes > _CONTRIBUTES * sizes.max(initial=0))
        for sensor in list(dict.fromkeys(self._sensors[large[np.argsort(-sizes[large])]].tolist()))[:most]:
            residual = int(large[self._sensors[large] == sensor][0])  # of the plainest detector that shows it
            d = int(charts.detectors[residual])
            measured, expected = self._streams[d].compared(residual - int(self._starts[d]))
            tare = self._tares.item(len(self.panel.signals.inputs) + sensor)
            found.append((sensor, measured + tare, expected + tare))
        return found
