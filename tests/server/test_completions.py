import mlx.core as mx
import mlx_lm
import pytest

from tests.server.deployment import ANSWER, deploy

COMPLETIONS = "/v1/completions"

# The SDK marks the whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def babbler(tiny_model):
    with deploy(tiny_model(script=None)) as deployment:
        yield deployment


def tokens(deployment, **fields):
    reply = deployment.post(COMPLETIONS, **{"max_tokens": 12, "logprobs": 0, **fields})
    return reply["choices"][0]["logprobs"]["tokens"]


def test_text_and_ids_are_the_same_prompt(talker):
    for prompt in ("Hello", talker.model.encode("Hello")):
        reply = talker.openai.completions.create(model="any", prompt=prompt)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (ANSWER, "stop")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 5)


def test_several_prompts_are_numbered_through_and_echoed(talker):
    fields = {"prompt": ["Hello", talker.model.encode("Ahoy")], "n": 2, "echo": True}
    expected = [f"Hello{ANSWER}"] * 2 + [ANSWER] * 2
    reply = talker.post(COMPLETIONS, **fields)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))
    assert reply["usage"]["prompt_tokens"] == 6

    texts = [""] * 4
    for chunk in talker.frames(COMPLETIONS, **fields):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == expected


def test_odd_characters_survive_a_client_that_splits_lines(talker):
    chunks = talker.frames(COMPLETIONS, prompt="Knock")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "€\u2028\ufffd quoth"


def test_logprobs_name_bytes_and_count_characters(talker):
    reply = talker.openai.completions.create(model="any", prompt="Knock", logprobs=2, max_tokens=4)
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens == ["bytes:\\xe2", "bytes:\\x82", "bytes:\\xac", "\u2028"]
    assert logprobs.text_offset == [0, 1, 1, 1]
    assert [len(top) for top in logprobs.top_logprobs] == [2] * 4
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_the_prompts_logprobs(babbler, max_tokens):
    prompts = [babbler.model.encode(text) for text in ("Hello there", "H")]
    fields = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    babbler.post(COMPLETIONS, prompt=prompts[0], max_tokens=1)  # A cache hit must skip no token.
    long, short = (choice["logprobs"] for choice in babbler.post(COMPLETIONS, **fields)["choices"])
    count = len(prompts[0])
    assert ("".join(long["tokens"][:count]), len(short["tokens"])) == (
        "Hello there",
        1 + max_tokens,
    )
    assert long["text_offset"] == list(range(count + max_tokens))
    assert (long["token_logprobs"][0], long["top_logprobs"][0]) == (None, None)

    logits = mlx_lm.load(str(babbler.model.path))[0](mx.array([prompts[0][:-1]]))[0]
    expected = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    own = [expected[place, token].item() for place, token in enumerate(prompts[0][1:])]
    assert long["token_logprobs"][1:count] == pytest.approx(own, abs=1e-3)
    best = [max(top.values()) for top in long["top_logprobs"][1:count]]
    assert best == pytest.approx(expected.max(axis=-1).tolist(), abs=1e-3)

    chunks = [chunk["choices"][0] for chunk in babbler.frames(COMPLETIONS, **fields)]
    scored = [chunk["logprobs"] for chunk in chunks if chunk["index"] == 0 and chunk["logprobs"]]
    assert [token for each in scored for token in each["tokens"]][:count] == long["tokens"][:count]


def test_an_echo_lists_the_stop_token_since_lm_eval_drops_the_last_entry(talker):
    listed = tokens(talker, prompt=ANSWER, echo=True, max_tokens=1)
    assert ("".join(listed[:-1]), listed[-1]) == (ANSWER, "<|im_end|>")


def test_ignore_eos_runs_to_the_limit(talker):
    reply = talker.post(COMPLETIONS, ignore_eos=True, max_tokens=20)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        20,
        "length",
    )


@pytest.mark.parametrize("seed", [0, -7, 2**64 - 1])
def test_a_seed_repeats_its_draws(babbler, seed):
    draws = [tokens(babbler, temperature=2, seed=number) for number in (seed, seed, 1)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("unseeded", [{}, {"seed": -1}])
def test_no_seed_draws_afresh(babbler, unseeded):
    assert tokens(babbler, temperature=5, **unseeded) != tokens(babbler, temperature=5, **unseeded)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_narrow_to_greedy(babbler, narrow):
    assert tokens(babbler, temperature=2, **narrow) == tokens(babbler, temperature=0)


def test_logit_bias_forces_a_token(babbler):
    assert tokens(babbler, logit_bias={str(ord("x")): 100}, temperature=0) == ["x"] * 12


@pytest.mark.parametrize(
    "penalty",
    [
        {"repetition_penalty": 50},
        {"repeat_penalty": 50},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
    ],
)
def test_each_penalty_breaks_a_run(babbler, penalty):
    # Just enough bias to make "x" win for the first two tokens.
    for bias in range(1, 100):
        fields = {"temperature": 0, "logit_bias": {str(ord("x")): bias}, "max_tokens": 2}
        if tokens(babbler, **fields) == ["x", "x"]:
            break
    fields["max_tokens"] = 12
    assert tokens(babbler, **fields, **penalty) != tokens(babbler, **fields)
