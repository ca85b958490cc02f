import re

from playwright.sync_api import expect

from tests.server.deployment import ANSWER, THOUGHT


def test_a_conversation_shows_its_figures_and_survives_a_reload(visit, talker):
    user = visit(talker.url)
    expect(user.page.locator("#model")).to_have_text(talker.service.info.name)
    expect(user.message).to_be_focused()
    user.page.keyboard.type("One")
    user.page.keyboard.press("Shift+Enter")
    user.ask(user.message.input_value() + "two")
    reasoning = user.page.get_by_text(THOUGHT)
    expect(reasoning).to_be_hidden()
    user.page.get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()

    user.ask("More")
    assert user.last_body["messages"] == [
        {"role": "user", "content": "One\ntwo"},
        {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT},
        {"role": "user", "content": "More"},
    ]
    timings = talker.post("/v1/chat/completions", messages=user.last_body["messages"])["timings"]
    prompt = timings["cache_n"] + timings["prompt_n"]
    figures = [
        re.compile(r"^first token [\d.]+ m?s$"),
        re.compile(r"^[\d.]+ tok/s$"),
        f"{timings['predicted_n']} tokens",
        re.compile(rf"^[1-9]\d* of {prompt} cached$"),
    ]
    expect(user.figures.last.locator("li")).to_have_text(figures)

    talker.settle()
    user.message.fill("A draft")
    user.page.reload()
    expect(user.questions).to_have_text(["One\ntwo", "More"])
    expect(user.answers).to_have_text([ANSWER, ANSWER])
    expect(user.figures.last.locator("li")).to_have_text(figures)
    expect(user.message).to_have_value("A draft")
    held = talker.service.status().checkpoints
    assert held > 0
    expect(user.panel_figure("Checkpoints held")).to_have_text(str(held))
    expect(user.panel_figure("Rebuilds queued")).to_have_text("0")
    expect(user.panel_figure("Weights")).to_have_text(
        f"{talker.service.status().weight_bytes / 2**20:.1f} MB"
    )


def test_edits_and_regenerated_replies_are_branches(visit, talker):
    user = visit(talker.url)
    versions = user.page.locator(".versions:visible > span")
    user.ask("First")
    user.ask("Second")
    user.button("Regenerate").last.click()
    expect(versions).to_have_text(["2 / 2"])
    assert user.last_history == ["First", ANSWER, "Second"]
    expect(user.figures).to_have_count(2)

    user.message.press("ArrowUp")
    expect(user.editor).to_have_value("Second")
    user.page.keyboard.press("Escape")
    expect(user.message).to_be_focused()
    user.button("Edit").first.click()
    user.page.keyboard.type(" again")
    user.page.keyboard.press("Enter")
    expect(user.questions).to_have_text(["First again"])
    expect(user.figures).to_have_count(1)
    assert user.last_history == ["First again"]

    user.button("Previous version").click()
    expect(user.questions).to_have_text(["First", "Second"])
    expect(user.button("Previous version").first).to_be_focused()
    user.button("Previous version").last.click()
    user.page.reload()
    expect(versions).to_have_text(["1 / 2", "1 / 2"])
    user.ask("Third")
    assert user.last_history == ["First", ANSWER, "Second", ANSWER, "Third"]


def test_an_editor_keeps_its_text_and_a_double_click_sends_once(visit, talker):
    user = visit(talker.url)
    user.message.fill("Hello")
    user.button("Send").dblclick()
    expect(user.figures).to_contain_text("tokens")
    expect(user.answers).to_have_text([ANSWER])

    user.message.press("ArrowUp")
    user.page.keyboard.type(" there")
    user.message.press("ArrowUp")
    expect(user.editor).to_be_focused()
    user.page.reload()
    expect(user.editor).to_have_value("Hello there")
    user.button("Cancel").click()
    expect(user.questions).to_have_text(["Hello"])


def test_settings_reach_the_model_and_outlast_a_reload(visit, talker):
    user = visit(talker.url)
    page = user.page

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_label("Theme").select_option("light")
    page.get_by_role("switch").uncheck()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.reload()
    assert background() == light
    user.ask("Hello")
    assert (user.last_history, user.last_body["temperature"]) == (["Be brief.", "Hello"], 0)
    expect(user.answers).to_have_text([ANSWER])
    expect(page.locator("details")).to_be_hidden()

    temperature = page.get_by_label("Temperature")
    temperature.fill("0,5")
    temperature.fill("500")
    expect(temperature).to_have_accessible_description(
        "Must be a number from 0 to 100. Still using 0,5."
    )
    page.get_by_label("Top k").fill("1.5")
    expect(page.get_by_label("Top k")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Reply limit").fill("2")
    user.ask("More")
    assert (user.last_body["temperature"], "top_k" in user.last_body) == (0.5, False)
    expect(user.figures.last).to_contain_text("Cut at the token limit")

    # The server takes both ends of every range that the page allows.
    ranges = page.evaluate("import('./page/state/settings.js').then((module) => module.NUMBERS)")
    for end in ("min", "max"):
        fields = {name: limits[end] for name, limits in ranges.items()}
        talker.post(
            "/v1/chat/completions", **{n: int(v) if v % 1 == 0 else v for n, v in fields.items()}
        )


SMALL_TARGETS = """() =>
    [...document.querySelectorAll("button, select, summary, nav a, .pair input")]
    .map((node) => [node.ariaLabel ?? node.textContent, node.getBoundingClientRect()])
    .filter(([, { width, height }]) => width && Math.min(width, height) < 44)
    .map(([name]) => name)"""


def test_a_phone_can_reach_and_dismiss_everything(visit, talker):
    user = visit(talker.url)
    page = user.page
    page.set_viewport_size({"width": 320, "height": 568})
    expect(page.locator("#panel")).to_be_hidden()
    user.ask("w" * 150)
    user.button("Regenerate").click()
    expect(user.button("Regenerate")).to_be_visible()
    assert page.evaluate("[document.body, scroller].map((node) => node.scrollWidth)") == [320, 320]

    for dismiss in (
        user.button("Close").click,
        lambda: page.keyboard.press("Escape"),
        lambda: page.mouse.click(5, 400),
    ):
        user.button("Settings").click()
        expect(user.panel_figure("Budget")).to_be_in_viewport()
        assert page.evaluate(SMALL_TARGETS) == []
        dismiss()
        expect(page.locator("#panel")).to_be_hidden()
        expect(user.button("Settings")).to_be_focused()

    user.button("New chat").click()
    user.button("Conversations").click()
    assert page.evaluate(SMALL_TARGETS) == []
    user.titles.click()
    expect(page.get_by_role("navigation")).to_be_hidden()
    expect(user.answers).to_have_text([ANSWER])
