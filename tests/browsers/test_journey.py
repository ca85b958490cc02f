"""One visit to the chat page, through all that leans on the browser."""

import time
from io import BytesIO

import pytest
from PIL import Image

from ds4.server.page.routes import FILES
from ds4.service.events import Output
from tests.server.deployment import deploy, held
from tests.support.script import Script

pytestmark = pytest.mark.browsers

PATIENCE_SECONDS = 30
ENTER, CONTROL = "\ue007", "\ue009"
PIECES = (
    "So 2*3*4 costs $5 or $10, and ",
    "$\\vec{v}^2$.\n\n",
    "- [x] done\n- also $\\sqrt{2}$\n\n\\[ \\frac{a}{b} \\]\n\n",
    "```python\ndef f():\n    return 'x'\n```",
)

# WebDriver cannot read the console of either browser, so the page keeps its own list.
WATCH = """
const note = (fault) => (localStorage.faults = `${localStorage.faults ?? ""}${fault}\\n`);
addEventListener("error", (event) => note(event.message ?? event.target.outerHTML), true);
addEventListener("unhandledrejection", (event) => note(event.reason));
addEventListener("securitypolicyviolation", (event) => note(event.violatedDirective));
console.error = console.warn = note;
localStorage.faults ??= "";
"""


@pytest.fixture
def server(tiny_model, tmp_path, monkeypatch):
    page = FILES["index.html"].read_text()
    watched = page.replace("<title>", '<script src="page/watch.js"></script><title>')
    for name, text in {"index.html": watched, "watch.js": WATCH}.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setitem(FILES, name, tmp_path / name)
    with deploy(tiny_model(script=Script(answer=PIECES)), context=1024) as deployment:
        yield deployment


class Tab:
    def __init__(self, driver):
        self.driver = driver

    def until(self, script, wanted, *arguments):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (found := self.driver.execute_script(f"return {script}", *arguments)) != wanted:
            assert time.monotonic() < deadline, f"{script} {arguments}: {found!r}, not {wanted!r}"
            time.sleep(0.1)

    def shows(self, selector, *texts):
        visible = "[...document.querySelectorAll(arguments[0])].filter((n) => n.offsetWidth)"
        self.until(f"{visible}.map((node) => node.textContent)", list(texts), selector)

    def has(self, selector, count=1):
        self.until("document.querySelectorAll(arguments[0]).length", count, selector)

    def find(self, selector):
        self.has(selector)
        return self.driver.find_element("css selector", selector)

    def click(self, name):
        """The first visible button of that name."""
        path = (
            f"//button[. = '{name}' or @aria-label = '{name}'][not(ancestor-or-self::*[@hidden])]"
        )
        self.driver.find_element("xpath", path).click()

    def has_ink_before(self, selector):
        """Whether anything is drawn in the 20 pixels to the left of the element."""
        box = self.driver.execute_script(
            "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()", selector
        )
        screen = Image.open(BytesIO(self.driver.get_screenshot_as_png())).convert("L")
        strip = screen.crop((box["left"] - 20, box["top"], box["left"] - 2, box["bottom"]))
        darkest, lightest = strip.getextrema()
        return lightest - darkest > 100

    def send(self, text):
        self.find("#message:enabled").send_keys(text + ENTER)


def test_a_visit(driver, server, tmp_path):
    tab = Tab(driver)
    driver.get(server.url)

    # A reply is shown as it streams, and keeps its text when it is stopped.
    with held(server, Output, after=len(Script().thought) + 1):
        tab.send("First")
        tab.has("[aria-busy=true] .katex")
        tab.click("Stop")
        tab.shows(".ending", "Stopped")
    tab.until("document.querySelector('.reply > .prose p').firstChild.data", PIECES[0])

    (tmp_path / "notes.txt").write_text("Tromsø is north.", encoding="utf-8")
    tab.find("#attach-files").send_keys(str(tmp_path / "notes.txt"))
    tab.until("composer.textContent.includes('notes.txt')", True)
    tab.send("Second")
    tab.has(".figures", 2)
    tab.has(".katex", 4)
    tab.shows(".hljs-keyword", "def", "return")
    tab.has(".prose input:checked")
    tab.until("[...document.fonts].some((font) => font.status === 'loaded')", True)
    colours = "[...document.querySelectorAll('pre span')].map((n) => getComputedStyle(n).color)"
    tab.until(f"new Set({colours}).size", 4)
    driver.save_screenshot(tmp_path / "page.png")
    assert tab.has_ink_before(".prose li:has(.katex)"), "the bullet beside a formula is hidden"

    # A selection is copied with its formula's source.
    driver.execute_script("scroller.focus()")
    driver.execute_script(
        "getSelection().selectAllChildren(document.querySelector('.reply > .prose p'))"
    )
    tab.find("#scroller").send_keys(CONTROL + "c")
    tab.find("#message").send_keys(CONTROL + "v")
    tab.until("message.value.trim()", "".join(PIECES[:2]).strip())
    tab.find("#message").send_keys(CONTROL + "a")
    tab.find("#message").send_keys("A draft")

    tab.click("Edit")
    driver.switch_to.active_element.send_keys(" again" + ENTER)
    tab.shows(".bubble", "First again")
    tab.has(".figures")
    tab.click("Previous version")
    tab.shows(".bubble", "First", "Second")

    driver.refresh()
    tab.shows(".bubble", "First", "Second")
    tab.shows(".versions > span", "1 / 2")
    tab.has(".katex", 4)
    tab.until("[turns.textContent.includes('notes.txt'), message.value]", [True, "A draft"])

    # Each tab sees what the other adds.
    first, address = driver.current_window_handle, driver.current_url
    driver.switch_to.new_window("tab")
    driver.get(address)
    tab.shows(".bubble", "First again")
    tab.click("New chat")
    tab.shows(".bubble")
    tab.send("Elsewhere")
    tab.has(".figures")
    driver.close()
    driver.switch_to.window(first)
    tab.has("#conversations a", 2)
    tab.shows(".bubble", "First", "Second")

    assert driver.execute_script("return localStorage.faults") == ""
