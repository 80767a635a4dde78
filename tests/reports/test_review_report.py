"""The review's page, in a browser."""

import pytest

from lumen_id import review
from lumen_id.reports import review_report
from tests.firings import changed, firing

ODD_NAME = "<i>m</i>"


def test_a_finding_leads_to_its_channel_over_the_familys_band(opened, tmp_path):
    baseline = [firing(seed, burn=1 - 0.01 * seed).rename(m_ox=ODD_NAME) for seed in range(10)]
    run = changed(firing(20, burn=0.9), "m_ox", 6, 7, lambda values, _: 0.7 * values).rename(m_ox=ODD_NAME)
    review_report(
        review(run, baseline=baseline, limits={"limits": {"p_cc": [0, 30]}}), tmp_path / "page.html"
    )
    tab = opened(tmp_path / "page.html")
    assert tab.locator(".verdict.bad").inner_text().startswith("Abnormal") and tab.locator("i").count() == 0
    tab.get_by_text(f"{ODD_NAME} fell below the family").click()
    panel = tab.locator(".panel.chosen")
    panel.locator(".u-over").hover()
    tab.wait_for_function("document.querySelector('.chosen .u-value').textContent != '–'")
    time, band, _, value = panel.locator(".u-value").all_text_contents()
    assert float(time) == pytest.approx(6.5, abs=0.05) and float(value) < 0.4 < float(band.split()[0]) < 0.5
    assert "red line" in tab.locator('.panel[data-name="p_cc"]').inner_text()

    tab.locator(".jumps button", has_text="drifts").first.click()
    panel.locator("canvas").wait_for()
    assert "drift" in panel.inner_text()
