"""No sequence of a user's actions, in two tabs and across restarts of the server, loses a message.

Whatever any tab has shown must at the end be reachable in a new tab, under the same parent and at
least as long. Whatever was typed must be in a message, or still in its box.
"""

import os
import random
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.serving import serving

SEED = int(os.environ.get("DS4_TEST_SEED", "0"))
HISTORIES = int(os.environ.get("DS4_TEST_HISTORIES", "1"))
STEPS = int(os.environ.get("DS4_TEST_STEPS", "36"))

DESCRIBE = """(article) => ({
    id: article.dataset.id,
    parent: article.previousSibling?.dataset.id ?? null,
    text: article.querySelector(":scope > :is(.bubble, .prose)")?.textContent.replace(/\\s/g, ""),
})"""
ON_SCREEN = f"() => [...turns.children].map({DESCRIBE}).filter(({{ text }}) => text)"
# In one task, so that the last look is the last thing that the page shows.
LOOK_AND_RELOAD = f"() => (location.reload(), ({ON_SCREEN})())"
EVERY_BRANCH = f"""async () => {{
    const found = [];
    const step = async (depth, name) => {{
        const button = turns.children[depth].querySelector(
            `.versions:not([hidden]) [aria-label="${{name}} version"][aria-disabled="false"]`);
        await button?.click();
        return Boolean(button);
    }};
    const walk = async (depth) => {{
        if (!turns.children[depth]) return;
        while (await step(depth, "Previous"));
        do {{
            found.push(({DESCRIBE})(turns.children[depth]));
            await walk(depth + 1);
        }} while (await step(depth, "Next"));
    }};
    await walk(0);
    return found;
}}"""
# A button may vanish at any moment, as when a reply ends, so it is found and clicked in one task.
CLICK = """([selector, text, choice]) => {
    const all = [...document.querySelectorAll(selector)].filter((node) =>
        node.offsetParent && node.textContent.includes(text) && node.ariaDisabled !== "true");
    all[Math.floor(choice * all.length)]?.click();
    return all.length > 0;
}"""
# The tab waits for nothing, or its reply has begun.
HAS_ANSWERED = """() => document.getElementById("stop").hidden
    || document.querySelector('.reply[aria-busy="true"] > .prose')?.textContent"""


class History:
    def __init__(self, visit, service, seed, server):
        self.random, self.service, self.server = random.Random(seed), service, server
        self.url = server.enter_context(serving(service))
        self.tabs = [visit(self.url), visit(self.url)]
        self.shown, self.typed, self.log = {}, [], []
        for tab in self.tabs:
            tab.page.get_by_role("switch").uncheck()

    def run(self):
        deck = []
        for _ in range(STEPS):
            if not deck:
                deck = [self.send] * 4 + [self.edit, self.regenerate, self.reload, self.stop] * 2
                deck += [self.step, self.join, self.join, self.new_chat, self.restart, self.step]
                self.random.shuffle(deck)
                deck.append(self.send)
            action = deck.pop()
            if self.random.random() < 0.35:
                self.tabs.reverse()
            self.log.append(action.__name__)
            action(self.tabs[0])
            for tab in self.tabs:
                self.note(tab.page.evaluate(ON_SCREEN))

    def note(self, messages):
        for message in messages:
            known = self.shown.get(message["id"], message)
            self.shown[message["id"]] = max(known, message, key=lambda each: len(each["text"]))

    def click(self, tab, selector, text=""):
        return tab.page.evaluate(CLICK, [selector, text, self.random.random()])

    def submit(self, tab, box):
        self.typed.append(f"word{len(self.typed)}.")
        box.fill(box.input_value() + self.typed[-1])
        box.press("Enter")

    def limit_reply(self, tab):
        tab.page.get_by_label("Reply limit").fill(self.random.choice(["4", "4", "150"]))

    def maybe_wait(self, tab):
        if self.random.random() < 0.8:
            tab.page.wait_for_function(HAS_ANSWERED, polling=20)

    def send(self, tab):
        self.limit_reply(tab)
        self.submit(tab, tab.message)
        self.maybe_wait(tab)

    def edit(self, tab):
        self.limit_reply(tab)
        if self.click(tab, ".question button", "Edit"):
            self.submit(tab, tab.page.locator("textarea:focus"))
            self.maybe_wait(tab)

    def regenerate(self, tab):
        self.limit_reply(tab)
        self.click(tab, ".reply button", "Regenerate")
        self.maybe_wait(tab)

    def stop(self, tab):
        self.click(tab, "#stop")

    def step(self, tab):
        self.click(tab, ".versions button")

    def new_chat(self, tab):
        self.click(tab, "#new-chat")

    def join(self, tab):
        """Opens the conversation that the other tab shows."""
        if address := urlsplit(self.tabs[1].page.url).fragment:
            tab.page.locator(f"nav a[href='#{address}']").click()
            expect(tab.page.locator(f"nav a[href='#{address}']")).to_have_attribute(
                "aria-current", "page"
            )

    def reload(self, tab):
        if self.random.random() < 0.7:
            tab.page.get_by_label("Reply limit").fill("1000")
            self.submit(tab, tab.message)
            self.maybe_wait(tab)
        with tab.page.expect_event("load"):
            self.note(tab.page.evaluate(LOOK_AND_RELOAD))
        expect(tab.message).to_be_enabled()

    def restart(self, tab):
        self.server.close()
        self.send(tab)
        self.server.enter_context(serving(self.service, port=urlsplit(self.url).port))


@pytest.mark.parametrize("seed", range(SEED, SEED + HISTORIES))
def test_nothing_is_lost(visit, rambler, seed):
    with ExitStack() as server:
        history = History(visit, rambler.service, seed, server)
        history.run()
        drafts = ""
        for tab in history.tabs:
            history.note(tab.page.evaluate(ON_SCREEN))
            tab.page.goto(f"{history.url}/health")
            drafts += tab.page.evaluate("JSON.stringify(sessionStorage)")

        reader, kept = visit(history.url), {}
        expect(reader.message).to_be_enabled()
        for link in reader.page.locator("nav a").all():
            link.click()
            expect(link).to_have_attribute("aria-current", "page")
            kept |= {each["id"]: each for each in reader.page.evaluate(EVERY_BRANCH)}

    assert len(history.shown) > STEPS / 4, history.log
    for key, message in history.shown.items():
        assert key in kept, (message, history.log)
        assert kept[key]["parent"] == message["parent"], history.log
        assert kept[key]["text"].startswith(message["text"]), history.log
    everything = drafts + "".join(each["text"] for each in kept.values())
    assert [word for word in history.typed if word not in everything] == [], history.log
