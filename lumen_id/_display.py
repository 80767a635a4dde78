"""How results show themselves. The drawing is that of `lumen_id.reports`, which is loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REPORTS = "lumen_id.reports.internal"


class Displayed:
    """Something with a summary in a notebook, and a main picture."""

    def plot(self) -> "Figure":
        """The main picture, as a matplotlib figure to show, change or save."""
        return import_module(_REPORTS).main_figure(self)

    def _repr_html_(self) -> str:
        return import_module(_REPORTS).summary_html(self)
