"""The diagnosis's page, in a browser."""

from lumen_id import Workers, diagnose, fit_diagnoser
from lumen_id.reports import diagnosis_report
from tests.firings import changed


def test_a_fault_leads_to_its_residual_on_the_shared_axis(heater, opened, tmp_path):
    diagnoser = fit_diagnoser(heater.runs(), model=heater.model("linear"), workers=Workers(1))
    run = changed(heater.run(40), "temperature", 15, 30, lambda values, _: values + 40)
    diagnosis_report(diagnoser, diagnose(diagnoser, run), tmp_path / "page.html")
    tab = opened(tmp_path / "page.html")
    tab.locator(".jumps button").first.click()
    tab.locator(".panel.chosen canvas").wait_for()
    assert tab.locator(".panel.chosen").get_attribute("data-name") == "temperature"
    score = tab.locator('.panel[data-name="score"]')
    score.scroll_into_view_if_needed()
    tab.wait_for_function("document.querySelector('.panel').panel.plot?.scales.x.min > 10")
    assert score.evaluate("e => e.panel.plot.scales.x.max") < 25
