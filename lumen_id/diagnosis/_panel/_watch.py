"""A panel at work in one run: its charts, which sensor they point to, and why."""

import numpy as np

from lumen_id.diagnosis._panel import _envelope
from lumen_id.diagnosis._panel._blame import Blame, match
from lumen_id.diagnosis._panel._charts import Charts, update
from lumen_id.diagnosis._panel._features import Features, describe
from lumen_id.diagnosis._panel._panel import LOW, Panel
from lumen_id.diagnosis._panel._tares import Tares, tare

BEYOND_DOUBT = 2.0  # outside the healthy conditions, a limit is at least this many times as wide
# A sensor's prediction may err there by this many standard deviations, and that much more for each scale beyond.
_EXTRAPOLATION, _PER_SCALE = 0.5, 2.0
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
        self._tares, self._drifts = Tares(panel), bool(np.isfinite(panel.drifts[LOW]).any())
        self.features = Features(len(self._sensors), panel.scaling)
        # Load the compiled code now, so that no step has to wait for it.
        self.reset()
        self.step(np.zeros(width), described=True)
        self.blame()
        self.reset()

    def reset(self) -> None:
        for record in (self.position, self.charts, self.features, self._tares):
            record.clear()
        for stream in self._streams:
            stream.reset()
        self._age = 0

    @property
    def drifted(self) -> str:
        """A sensor that has drifted well beyond its healthy range, or empty."""
        return self.panel.signals.outputs[self._tares.far] if self._tares.far >= 0 else ""

    @property
    def cold_start(self) -> float:
        """The score that the last sample may have, only because the signals' past before the run is not known."""
        scores = self.panel.cold_start
        return scores.item(self._age - 1) if 0 < self._age <= len(scores) else 0.0

    def step(self, row: np.ndarray, *, described: bool, residuals: np.ndarray | None = None) -> float:
        """Take in the inputs and outputs of a sample, and return the score. ``described`` updates the features."""
        _envelope.step(self.position, row)
        self._age += 1
        rows = row[None]
        if self._drifts:
            tare(self._tares, row)
            rows = self._tares.rows
        if self._streams:
            if residuals is None:
                residuals = np.concatenate([s.advance(rows) for s in self._streams], 1, self._residuals)[0]
            update(self.charts, residuals, self.position.terms)
        if described:
            describe(self.features, self.charts, row)
        return self.charts.score

    def score_outside(self) -> float:
        """The score of the last sample alone, against limits that allow for the errors of extrapolation.

        Between the healthy operating points, the charts count too.
        """
        charts, terms = self.charts, self.position.terms
        sizes, allowance = charts.spread @ terms, _EXTRAPOLATION * (1 + _PER_SCALE * self.position.excess)
        near = charts.spread[:, _envelope.ACTIVITY :] @ terms[_envelope.ACTIVITY :] + self._usual_size
        limits = BEYOND_DOUBT * charts.limits[0] * near + allowance * self.panel.sensitivities
        if self._drifts:  # out there, what was taken off as drift may be the inputs' doing
            amounts = np.abs(self._tares.amounts)
            limits += near * (amounts @ np.abs(self.panel.signatures[: len(amounts)]))
        alone = float(np.max(np.abs(charts.tested[0]) * sizes / limits, initial=0.0))
        return max(alone, self.charts.score / _BETWEEN) if self.position.between else alone

    def blame(self) -> Blame:
        """Which sensor the last sample points to. The next call overwrites it."""
        match(self._blame, self.charts)
        return self._blame

    def contributions(self, most: int) -> list[tuple[int, float, float]]:
        """The sensors that are furthest out on that chart, each with what was measured and what was expected."""
        charts, found = self.charts, []
        sizes = np.abs(charts.tested[charts.chart]) / charts.limits[charts.chart] * (self._sensors >= 0)
        large = np.flatnonzero(sizes > _CONTRIBUTES * sizes.max(initial=0))
        for sensor in list(dict.fromkeys(self._sensors[large[np.argsort(-sizes[large])]].tolist()))[:most]:
            residual = int(large[self._sensors[large] == sensor][0])  # of the plainest detector that shows it
            d = int(charts.detectors[residual])
            measured, expected = self._streams[d].compared(residual - int(self._starts[d]))
            drift = self._tares.amounts.item(sensor)
            found.append((sensor, measured + drift, expected + drift))
        return found
