from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.server.deployment import ANSWER, HELLO, wait_until
from tests.support.serving import serving


def test_a_long_reply_is_followed_until_the_reader_scrolls_and_can_be_stopped(visit, rambler):
    user = visit(rambler.url)
    page = user.page
    user.send("Go on")
    page.wait_for_selector(".reply > .prose > p:nth-child(40)", state="attached")
    assert page.evaluate("scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight") <= 1
    lines = page.evaluate("scroller.scrollTop = 0, document.querySelectorAll('.prose p').length")
    page.wait_for_selector(f".reply > .prose > p:nth-child({lines + 10})", state="attached")
    assert page.evaluate("scroller.scrollTop") == 0

    page.keyboard.press("Escape")
    expect(user.figures).to_contain_text("Stopped")
    expect(user.figures).to_contain_text("tok/s")
    expect(user.figures).to_contain_text("cached")
    wait_until(lambda: rambler.service.status().running == 0)
    expect(user.notice).to_have_text("")

    user.send("Once more")
    expect(user.answers.nth(1)).to_contain_text("Ahoy")
    user.button("Stop").click()
    expect(user.figures.nth(1)).to_contain_text("Stopped")

    # With the only seat taken, a regenerated reply gets no token, and the old one returns.
    wait_until(lambda: rambler.service.status().running == 0)
    with rambler.openai.chat.completions.create(model="", messages=HELLO, stream=True):
        user.button("Regenerate").last.click()
        expect(user.answers.nth(1)).to_be_empty()
        user.button("Stop").click()
        expect(user.answers.nth(1)).to_contain_text("Ahoy")


def test_a_reload_or_a_lost_server_keeps_the_reply_so_far(visit, rambler):
    with serving(rambler.service) as url:
        user = visit(url)
        user.send("Go on")
        expect(user.answers).to_contain_text("Ahoy")
        user.page.reload()
        expect(user.figures).to_contain_text("Interrupted")
        expect(user.answers).to_contain_text("Ahoy")
        user.send("Once more")
        expect(user.answers.nth(1)).to_contain_text("Ahoy")
    expect(user.notice).to_contain_text("shutting down")
    expect(user.figures.nth(1)).to_contain_text("Interrupted")
    expect(user.page.get_by_role("status")).to_have_text("Offline")

    user.button("Regenerate").last.click()
    expect(user.notice).to_contain_text("cannot be reached")
    expect(user.answers.nth(1)).to_contain_text("Ahoy")
    with serving(rambler.service, port=urlsplit(url).port):
        expect(user.page.get_by_role("status")).to_have_text("Ready")
        expect(user.notice).to_have_text("")


def test_a_message_past_the_context_stays_where_it_was_typed(visit, talker):
    user = visit(talker.url)
    user.ask("Hello")
    long = "word " * 200
    user.send(long)
    expect(user.notice).to_contain_text("Shorten the message or start a new chat")
    expect(user.message).to_have_value(long)

    user.button("Dismiss").click()
    user.button("Edit").click()
    editor = user.page.get_by_label("Edited message")
    editor.fill(long)
    editor.press("Enter")
    expect(user.notice).to_contain_text("prompt is too long")
    expect(editor).to_have_value(long)
    user.button("Cancel").click()
    expect(user.questions).to_have_text(["Hello"])
    expect(user.answers).to_have_text([ANSWER])


def test_the_page_asks_for_the_key(visit, talker):
    with serving(talker.service, key="sesame") as url:
        user = visit(url)
        key = user.page.get_by_label("API key")
        user.button("Cancel").click()
        expect(user.page.get_by_role("status")).to_have_text("Needs a key")
        expect(user.button("Enter the API key")).to_be_visible()

        user.send("Hello")
        key.fill("barley")
        key.press("Enter")
        expect(user.page.get_by_text("The server refused that key.")).to_be_visible()
        key.fill("sesame")
        key.press("Enter")
        expect(user.answers).to_have_text([ANSWER])
        expect(user.panel_figure("Budget")).to_be_visible()

        user.page.reload()
        expect(user.page.get_by_role("status")).to_have_text("Ready")
        assert "sesame" not in user.page.evaluate("JSON.stringify(localStorage)")
