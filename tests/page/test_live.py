"""What the page shows and steers while the server works."""

import re
import shutil
import threading

from playwright.sync_api import expect

from ds4.service.events import Output, Progress
from ds4.service.models.loader import ModelLoader
from tests.server.deployment import ANSWER, deploy, held
from tests.server.several import several
from tests.support.script import Script

# It leaves no pause in which a warm request could start.
SEND_AT_ONCE = """(text) => {
    message.value = text;
    message.dispatchEvent(new Event("input"));
    composer.requestSubmit();
}"""


def computed_tokens(user):
    figures = user.figures.last.text_content().replace(",", "")
    cached, prompt = re.search(r"(\d+) of (\d+) cached", figures).groups()
    return int(prompt) - int(cached), int(prompt)


def test_after_a_paste_and_a_pause_almost_nothing_is_left_to_compute(visit, rambler):
    user = visit(rambler.url)
    ready = user.page.get_by_text("Next turn ready")
    user.page.get_by_label("System prompt").fill("Be brief.")
    user.page.get_by_label("Reply limit").fill("12")
    user.message.focus()
    user.page.keyboard.insert_text("A long paste. " * 150)
    expect(ready).to_be_visible()
    warm = [r.post_data_json for r in user.requests if r.method == "POST"][-1]
    user.message.press("Enter")
    computed, prompt = computed_tokens(user)
    assert prompt > 2000
    assert computed < 20
    assert warm == user.last_body | {"max_tokens": 0}

    # The claim is made once the server holds the next prompt, and ends when other work has run.
    expect(ready).to_be_visible()
    rambler.post("/v1/completions", max_tokens=2)
    expect(ready).to_be_hidden()


def test_a_ready_turn_computes_only_the_new_message(visit, talker):
    user = visit(talker.url)
    user.ask("A question of some length, to tell the old turn from the new. " * 3)
    claimed = user.page.get_by_text("Next turn ready").text_content()
    user.page.evaluate(SEND_AT_ONCE, "Why?")
    expect(user.figures).to_have_count(2)
    computed, prompt = computed_tokens(user)
    assert computed < 20
    assert claimed == f"Next turn ready: {prompt - len('Why?')} tokens cached"


def test_prefill_and_thinking_are_shown_live_and_a_thought_can_be_cut_short(visit, tiny_model):
    model = tiny_model(script=Script(thinking="endless"))
    with deploy(model, prefill_chunk=64) as ponderer:
        user = visit(ponderer.url)
        live = user.page.locator(".live-figures")
        expect(user.message).to_be_focused()
        with held(ponderer, Output, after=5) as (_, go_on):
            with held(ponderer, Progress):
                user.page.evaluate(SEND_AT_ONCE, "word " * 60)
                expect(live).to_contain_text(re.compile(r"Reading \d+ of 3\d\d tokens"))
                assert 0 < user.page.get_by_label("Prefill").evaluate("(bar) => bar.position") < 1
            expect(live).to_contain_text(re.compile(r"[\d.]+ tok/s\d+ tokens"))
            user.page.get_by_label("Thinking budget").fill("3")
            user.send("Queued")
            expect(user.page.get_by_text("will be sent when the reply ends")).to_be_visible()
            with user.page.expect_response("**/control"):
                user.button("Answer now").click()
            go_on.set()
        expect(user.answers).to_have_text([ANSWER, ANSWER])
        expect(user.questions.last).to_have_text("Queued")
        thoughts = user.page.locator("details .prose").all_text_contents()
        assert 3 < len(thoughts[0].split()) < 16
        assert thoughts[1] == "Hmmm, pondering thine"
        user.page.close()


def test_the_picker_loads_a_model_and_says_so(visit, tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model().path, tmp_path / "first")
    shutil.copytree(tiny_model(script=Script(answer=("Howdy",))).path, tmp_path / "second")
    with several(tmp_path) as server:
        allowed, load = threading.Event(), ModelLoader.load
        monkeypatch.setattr(ModelLoader, "load", lambda *given: allowed.wait(60) and load(*given))
        user = visit(server.url)
        picker, status = user.page.get_by_label("Model"), user.page.get_by_role("status")
        user.ask("Hello")
        picker.select_option("second")
        expect(status).to_have_text("Loading…")
        expect(picker.locator("option")).to_have_text(["first (loaded)", "second (loading…)"])
        allowed.set()
        expect(status).to_have_text("Ready")
        user.page.reload()
        expect(user.answers).to_have_count(1)
        user.ask("Again")
        expect(user.answers).to_have_text([ANSWER, "Howdy"])
        expect(user.figures.first.locator("li").last).to_have_text("first")
        user.page.close()
