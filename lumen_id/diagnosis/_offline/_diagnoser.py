"""The diagnoser that users hold. It is a `MonitorDesign` that can also run a monitor, so it comes after that."""

import xarray as xr

from lumen_id._arguments import opened
from lumen_id._display import Displayed
from lumen_id._files import PathLike
from lumen_id.datasets import Data
from lumen_id.diagnosis._averaging import averaged
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._monitor._residuals import feature_names
from lumen_id.estimators.internal import logged_signals, one_run


class Diagnoser(MonitorDesign, Displayed):
    """A model of the healthy plant with calibrated alarm limits. `fit_diagnoser` makes one."""

    def features(self, data: Data) -> xr.DataArray:
        """The inputs of the classifier on the filter's residuals, over one run: by time step and feature."""
        run, monitor, table = averaged(one_run(data, "features"), self.stride), Monitor(self), []
        for commands, readings in zip(*logged_signals(self.model, run), strict=True):
            monitor.step_block(commands, readings, False)
            table.append(monitor.pipeline.residuals.features.copy())
        names = feature_names(self.model.ports.outputs.names)
        return xr.DataArray(table, {"time": run["time"], "feature": names}, ("time", "feature"))


def load_diagnoser(path: PathLike) -> Diagnoser:
    """Open a diagnoser file."""
    return Diagnoser.load(path)


def as_diagnoser(diagnoser: Diagnoser | PathLike) -> Diagnoser:
    """``diagnoser`` itself, or the one in that file."""
    return opened(diagnoser, Diagnoser, Diagnoser.load, "diagnoser")
