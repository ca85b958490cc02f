"""Finds a Chromium, and uses the page in it as a person would."""

import shutil
from dataclasses import dataclass, field

from playwright.sync_api import Page, expect

BROWSERS = (
    "chromium",
    "google-chrome",
    "chromium-browser",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)


def find_browser():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


@dataclass
class Visitor:
    page: Page
    requests: list = field(default_factory=list)

    def __post_init__(self):
        self.page.on("request", lambda request: self.requests.append(request))
        self.message = self.page.get_by_label("Message", exact=True)
        self.questions = self.page.locator(".bubble")
        self.answers = self.page.locator(".reply > .prose")
        self.figures = self.page.locator(".figures")
        self.notice = self.page.get_by_role("alert")
        self.editor = self.page.get_by_label("Edited message")
        self.titles = self.page.locator("#conversations a > span")

    @property
    def last_body(self):
        """Of the last request for a reply, which a warm request is not."""
        bodies = (r.post_data_json for r in self.requests if r.url.endswith("/completions"))
        return [body for body in bodies if body.get("max_tokens") != 0][-1]

    @property
    def last_history(self):
        return [message["content"] for message in self.last_body["messages"]]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        """Sends, and waits for the whole reply."""
        expect(self.message).to_be_enabled()
        before = self.figures.count()
        self.send(text)
        expect(self.figures).to_have_count(before + 1)

    def panel_figure(self, name):
        return self.page.locator(f"dt:text-is('{name}') + dd")
