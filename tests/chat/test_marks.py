"""Marks come from one rendering, and include those that rendering each sequel would give."""

import random
from dataclasses import replace

import pytest

from ds4.chat.conversation import Chat, Message, Thinking
from ds4.chat.prompt.prediction import prefix as prediction
from ds4.chat.prompt.prediction.landmarks import Landmark
from tests.chat.replies import TOOLS, ask, call, extend, parse, results, written
from tests.chat.vendors import VENDORS, custom, vendor
from tests.support.templates import MODEL_OPENS, PROMPT_OPENS

TEXTS = (
    "Go",
    "You",
    " Hello there \n",
    "\n{}",
    "user\n<think>x</think>",
    "Be brief.",
    "<|im_end|>",
)
OWN = {"prompt opens": PROMPT_OPENS.text, "model opens": MODEL_OPENS.text, "none": None}


def model_of(name):
    return custom(OWN[name]) if name in OWN else vendor(name)


def random_chat(seed):
    """A history as agents and chat clients send them."""
    rng = random.Random(seed)
    tools, echo = TOOLS * rng.randrange(2), rng.choice([0, 0.5, 1])
    messages = [Message("system", rng.choice(TEXTS))] * rng.randrange(2)

    def thought():
        return "Hm." if rng.random() < echo else None

    for turn in range(rng.randint(1, 3)):
        if turn:
            messages.append(Message("assistant", rng.choice(TEXTS), thought()))
        messages.append(Message("user", rng.choice(TEXTS)))
        for _ in range(rng.randrange(4) if tools else 0):
            calls = (call(id=f"call{len(messages):05}", city="Oslo"),)
            step = Message("assistant", rng.choice(["", "", "Wait."]), thought(), calls)
            messages += [step, *results(step, rng.choice(TEXTS))]
    thinking = Thinking(rng.choice([None, None, True, False]), rng.choice([None, "high"]))
    return Chat(tuple(messages), tools, thinking=thinking)


def marks_and_renderings(format, chat, early=0):
    """Also checks the marks against those of rendered sequels, within `early` tokens."""
    render, renderings = format.template.render, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            format.template, "render", lambda *a, **k: renderings.append(1) or render(*a, **k)
        )
        marks, count = format.prompt(chat).marks, len(renderings)
        patch.setattr(Landmark, "find", lambda *_: None)
        for expected in format.prompt(chat).marks:
            assert any(0 <= expected - mark <= early for mark in marks), chat
    return marks, count


@pytest.mark.parametrize("name", [*OWN, *VENDORS])
def test_a_prompt_takes_one_rendering(name):
    format = model_of(name).format
    # Mistral lists the tools before each message that equals the user's last, also the first.
    early = int(name == "mistral")
    for seed in range(40):
        marks, renderings = marks_and_renderings(format, random_chat(seed), early)
        assert renderings == 1, random_chat(seed)
        assert 0 < len(marks) <= 3


@pytest.mark.parametrize("name", [*OWN, *VENDORS])
def test_a_prediction_renders_the_history_once_and_equals_one_that_renders_each_sequel(name):
    format = model_of(name).format
    for seed in range(10):
        chat = random_chat(seed)
        calls = (call(id="call_next"),) if chat.tools and seed % 2 else ()
        reply = Message("assistant", "" if calls else "Last words.", "Hm.", calls)
        chat = extend(chat, Message("user", "The latest"))
        render, texts = format.template.render, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                format.template,
                "render",
                lambda *a, **k: texts.append(render(*a, **k)) or texts[-1],  # noqa: B023
            )
            prefix = format.next_prefix(chat, reply)
            assert sum("The latest" in text for text in texts) == 1, chat
            patch.setattr(Landmark, "find", lambda *_: None)
            patch.setattr(
                prediction, "_SLOT", "\ufdd0\ufdd0"
            )  # Escaping hides it, so it is not found.
            expected = format.next_prefix(chat, reply)
        assert prefix.tokens == expected.tokens, chat
        for mark in set(expected.marks) - {len(expected.tokens)}:
            assert any(0 <= mark - found <= (name == "mistral") for found in prefix.marks), chat


@pytest.mark.parametrize("name", ["model opens", "qwen3", "qwen3.5", "gpt-oss", "gemma4", "kimi"])
def test_a_loop_of_sampled_calls_takes_one_rendering(name):
    model = model_of(name)
    chat = ask(tools=TOOLS)
    for city in ("Oslo", "Rome"):
        meant = Message("assistant", "", "Look.", (call(city=city),))
        turn = parse(model, chat, written(model, chat, meant))
        chat = extend(chat, turn, *results(turn))
        assert marks_and_renderings(model.format, chat)[1] == 1


@pytest.mark.parametrize("name", ["prompt opens", "qwen3", "gpt-oss"])
@pytest.mark.parametrize(
    "chat",
    [
        ask(template_options={"preserve_thinking": True}),
        replace(extend(ask(), Message("assistant", "It is")), continue_last=True),
        extend(ask(), Message("assistant", "Done.")),
        extend(ask(), Message("system", "Late")),
    ],
)
def test_a_rare_shape_of_chat_is_learned_at_its_first_request(name, chat):
    format = model_of(name).format
    format.prompt(chat)
    assert marks_and_renderings(format, chat)[1] == 1


def test_a_template_that_goes_by_the_text_has_its_sequel_rendered():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
        "<|im_start|>{% if 'hush' in messages[-1].content %}<think></think>{% endif %}"
    )
    format = custom(template).format
    (mark,), renderings = marks_and_renderings(format, ask("hush"))
    assert (mark, renderings) == (len(format.prompt(ask("hush")).tokens) - 2, 2)
