"""Interactive plots, in a browser."""

import numpy as np
import pytest

from lumen_id.reports._page import Page
from lumen_id.reports._plots._packing import thin
from lumen_id.reports._plots._panels import Band, Jump, Panel, Span, Trace, spans_where

TIME = np.arange(1001) / 100
ODD_NAME = '</script><i>"p"'


def shown(tab, index):
    """The stretch of time that a panel shows, once it is in view."""
    panel = tab.locator(".panel").nth(index)
    panel.scroll_into_view_if_needed()
    panel.locator("canvas").wait_for()
    tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return panel.evaluate("e => [e.panel.plot.scales.x.min, e.panel.plot.scales.x.max]")


def drag(tab, start, end):
    box = tab.locator(".u-over").first.bounding_box()
    tab.mouse.move(box["x"] + start * box["width"], box["y"] + 40)
    tab.mouse.down()
    tab.mouse.move(box["x"] + end * box["width"], box["y"] + 40, steps=3)
    tab.mouse.up()


@pytest.fixture
def tab(opened, tmp_path):
    page, names = Page("Plots"), [ODD_NAME, *(f"channel {k}" for k in range(1, 12))]
    page.jumps([Jump("A finding", 6.0, 7.0, "channel 11")], axis="run")
    band, span = Band("family", [0, 20], [2, 22], x=[0, 10]), Span(6, 7, ODD_NAME)
    panels = [Panel(name, [Trace(name, 2 * TIME + 1)], "bar", [band], [span]) for name in names]
    page.plots("The first", TIME, panels[:2], axis="run")
    page.plots("The rest", TIME, panels[2:], axis="run")
    page.plots("Another axis", TIME, [Panel("score", [Trace("score", TIME)], log=True)])
    page.save(tmp_path / "page.html")
    return opened(tmp_path / "page.html")


def test_plots_of_one_axis_zoom_and_pan_together(tab):
    assert shown(tab, 0) == [0, 10]
    drag(tab, 0.2, 0.4)
    assert shown(tab, 1) == pytest.approx([2, 4], abs=0.05)
    tab.keyboard.down("Shift")
    drag(tab, 0.75, 0.25)
    tab.keyboard.up("Shift")
    assert shown(tab, 11) == pytest.approx([3, 5], abs=0.05)
    assert shown(tab, 12) == [0, 10]
    tab.get_by_text("Zoom out").first.click()
    assert shown(tab, 0) == pytest.approx([2, 6], abs=0.1)
    tab.locator(".u-over").first.dblclick()
    assert shown(tab, 1) == [0, 10]


def test_the_cursor_shows_values_in_every_plot_and_names_stay_text(tab):
    shown(tab, 1)
    tab.locator(".u-over").first.hover()
    legend = tab.locator(".panel").nth(1).locator(".u-value")
    tab.wait_for_function("document.querySelectorAll('.u-value')[4].textContent != '–'")
    time, band, _, value = legend.all_text_contents()
    assert float(time) == pytest.approx(5, abs=0.05) and float(value) == pytest.approx(2 * float(time) + 1)
    assert [float(edge) for edge in band.split(" to ")] == pytest.approx(float(value) + np.array([-1, 1]))
    assert tab.locator("i").count() == 0 and ODD_NAME in tab.locator(".panel").first.inner_text()


def test_a_click_jumps_to_the_finding(tab):
    tab.get_by_text("A finding").click()
    box = tab.locator(".panel.chosen").bounding_box()
    assert tab.locator(".panel.chosen").get_attribute("data-name") == "channel 11" and 0 < box["y"] < 800
    assert shown(tab, 11) == [5.5, 7.5]


def test_thinning_keeps_peaks_and_gaps():
    x, values = np.arange(100_003.0), np.zeros(100_003)
    values[[777, 778, -1]], values[5000:9000] = (9, -4, 3), np.nan
    kept_x, kept = thin(x, values, 501)
    assert len(kept) <= 501 and (np.diff(kept_x) > 0).all()
    assert kept[np.abs(kept) > 0].tolist() == [9, -4, 3] and abs(kept_x[np.nanargmax(kept)] - 777) < 400
    assert np.isnan(kept[(kept_x > 5400) & (kept_x < 8600)]).all()


def test_a_flickering_flag_becomes_few_spans_that_cover_it():
    where = np.arange(10_000) % 3 == 0
    where[4000:6000] = False
    spans = spans_where(np.arange(10_000.0), where)
    covered = np.zeros(10_000, bool)
    for span in spans:
        covered[int(span.start) : int(span.end)] = True
    assert len(spans) == 200 and covered[where].all() and not covered[4000:6000].any()
