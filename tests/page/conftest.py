import os
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from ds4.settings import Speculation
from tests.page.browser import Visitor, find_browser
from tests.server.deployment import deploy
from tests.support.script import Script

PATIENCE_MS = 60_000


# Not for the session: Playwright keeps an event loop running on this thread, which breaks asyncio.
@pytest.fixture(scope="package")
def browser():
    executable = find_browser()
    if executable is None:
        if os.environ.get("CI") == "true" and sys.platform == "linux":
            pytest.fail("CI needs Chromium on PATH")
        pytest.skip("neither Chromium nor Chrome is installed")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a URL in a new tab. A script error or a breach of the page's policy fails the test."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))

        def open_tab(url):
            visitor = Visitor(context.new_page())
            visitor.page.goto(url)
            # The page's scripts go on after its load event, and enable the composer last.
            expect(visitor.page.locator("#message:disabled")).to_have_count(0)
            return visitor

        yield open_tab
    assert not faults


@pytest.fixture(scope="package")
def talker(tiny_model):
    with deploy(tiny_model(), context=512) as deployment:
        yield deployment


@pytest.fixture(scope="package")
def rambler(tiny_model):
    """Its answer never ends, and it serves one request at a time."""
    script = Script(answer=("Ahoy", " matey\n\n"), endless=True)
    model = tiny_model(script=script, config={"max_position_embeddings": 65536})
    with deploy(model, max_batch=1, speculation=Speculation(types=("none",))) as deployment:
        yield deployment
