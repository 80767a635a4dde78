"""A real browser with no network, for the pages."""

import shutil

import pytest


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser):
    """Opens a file. The test fails if the page raises an error or asks for anything else."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 1100, "height": 800}), []

    def open_page(path):
        tab = context.new_page()
        tab.on("pageerror", trouble.append)
        tab.on(
            "request", lambda asked: asked.url.startswith((path.as_uri(), "data:")) or trouble.append(asked)
        )
        tab.goto(path.as_uri())
        return tab

    yield open_page
    context.close()
    assert not trouble
