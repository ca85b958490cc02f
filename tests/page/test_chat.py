import re

from playwright.sync_api import expect

from tests.server.deployment import ANSWER, THOUGHT


def test_a_conversation_shows_its_figures_and_survives_a_reload(visit, talker):
    user = visit(talker.url)
    expect(user.page.locator("#model")).to_have_text(talker.service.info.name)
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


def test_regenerate_edit_and_new_chat(visit, talker):
    user = visit(talker.url)
    user.ask("First")
    user.ask("Second")
    with user.page.expect_request("**/completions"):
        user.button("Regenerate").click()
    assert user.last_history == ["First", ANSWER, "Second"]
    expect(user.button("Send")).to_be_visible()
    expect(user.answers).to_have_text([ANSWER, ANSWER])

    editor = user.page.get_by_label("Edited message")
    user.message.press("ArrowUp")
    expect(editor).to_have_value("Second")
    user.page.keyboard.press("Escape")
    expect(user.message).to_be_focused()
    user.button("Edit").first.click()
    user.page.keyboard.type(" again")
    user.page.keyboard.press("Enter")
    expect(user.questions).to_have_text(["First again"])
    expect(user.figures).to_have_count(1)
    assert user.last_history == ["First again"]

    other_tab = visit(talker.url)
    user.button("New chat").click()
    expect(other_tab.questions).to_have_count(0)
    user.button("Undo").click()
    expect(user.answers).to_have_text([ANSWER])
    expect(other_tab.answers).to_have_text([ANSWER])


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

    page.set_viewport_size({"width": 320, "height": 568})
    expect(page.locator("#panel")).to_be_hidden()
    user.ask("w" * 150)
    assert page.evaluate("[document.body, scroller].map((node) => node.scrollWidth)") == [320, 320]
    user.button("Panel").click()
    expect(user.panel_figure("Budget")).to_be_in_viewport()
