"""One conversation with images, sent through each API's own SDK."""

from typing import NamedTuple

from tests.support.pictures import data_url, in_base64


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int


def chat_part(data, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(data), **fields}}


def responses_part(data, detail="auto"):
    return {"type": "input_image", "image_url": data_url(data), "detail": detail}


def anthropic_part(data):
    source = {"type": "base64", "media_type": "image/jpeg", "data": in_base64(data)}
    return {"type": "image", "source": source}


def written(turns, image_part, text_type="text"):
    """A turn is the assistant's text, or a list of the user's texts and files."""
    return [
        {"role": "assistant", "content": turn}
        if isinstance(turn, str)
        else {
            "role": "user",
            "content": [
                {"type": text_type, "text": part} if isinstance(part, str) else image_part(part)
                for part in turn
            ],
        }
        for turn in turns
    ]


def ask_chat(server, turns, limit):
    reply = server.openai.chat.completions.create(
        model="", messages=written(turns, chat_part), max_tokens=limit, temperature=0
    )
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return Answer(reply.choices[0].message.content, reply.usage.prompt_tokens, cached)


def ask_responses(server, turns, limit):
    items = written(turns, responses_part, "input_text")
    reply = server.openai.responses.create(
        model="", input=items, max_output_tokens=limit, temperature=0
    )
    counted = server.openai.responses.input_tokens.count(model="", input=items)
    assert counted.input_tokens == reply.usage.input_tokens
    cached = reply.usage.input_tokens_details.cached_tokens
    return Answer(reply.output_text, reply.usage.input_tokens, cached)


def ask_anthropic(server, turns, limit):
    messages = written(turns, anthropic_part)
    reply = server.anthropic.messages.create(
        model="any", messages=messages, max_tokens=limit, extra_body={"temperature": 0}
    )
    usage = reply.usage
    total = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    counted = server.anthropic.messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == total
    return Answer(reply.content[-1].text, total, usage.cache_read_input_tokens)


def ask_ollama(server, turns, limit):
    messages = [
        {"role": "assistant", "content": turn}
        if isinstance(turn, str)
        else {"role": "user", "content": turn[-1], "images": turn[:-1]}
        for turn in turns
    ]
    # The SDK drops the count of cached tokens, which the server also keeps.
    before = server.metrics()["ds4_cached_tokens_total"]
    reply = server.ollama.chat("any", messages, options={"num_predict": limit, "temperature": 0})
    cached = server.metrics()["ds4_cached_tokens_total"] - before
    return Answer(reply.message.content, reply.prompt_eval_count, cached)


APIS = {
    "chat": ask_chat,
    "responses": ask_responses,
    "anthropic": ask_anthropic,
    "ollama": ask_ollama,
}


def converse(server, api, decoded, files, questions, *, rows, limit):
    """Shows an image, asks again, shows a second, and last swaps the first for a third.

    Checks what each step decodes, encodes and finds cached, and returns the four answers. The
    files must have one size, which takes `rows` placeholders in one tile.
    """
    first, second, third = files

    def ask(turns, new):
        decoded.clear()
        before = server.service.status().encoded_images
        answer = APIS[api](server, turns, limit)
        server.settle()
        assert decoded == new
        assert server.service.status().encoded_images - before == len(new)
        return answer

    turns = [[first, questions[0]]]
    shown = ask(turns, [first])
    turns += [shown.text, [questions[1]]]
    again = ask(turns, [])
    assert again.cached_tokens > shown.prompt_tokens > rows
    more = ask([*turns, again.text, [second, questions[0]]], [second])
    assert again.prompt_tokens < more.cached_tokens < more.prompt_tokens - rows
    swapped = ask([[third, questions[0]]], [third])
    assert swapped.prompt_tokens == shown.prompt_tokens
    assert swapped.cached_tokens < swapped.prompt_tokens - rows
    return [answer.text for answer in (shown, again, more, swapped)]
