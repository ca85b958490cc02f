"""Engine mode: loads the model as the server does, and makes the tokens to walk."""

import logging
from collections.abc import Iterator

from ds4.bench import prose
from ds4.bench.engine.sweep import Frontier, Sweep
from ds4.bench.engine.walk import walk
from ds4.bench.errors import BenchError
from ds4.chat.conversation import Chat, Message
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.template import load_template
from ds4.engine.host import Host
from ds4.model import memory
from ds4.model.source.tokenizer import load_tokenizer
from ds4.prompt_file import read_prompt
from ds4.settings import Settings

log = logging.getLogger(__name__)

# No token of the made-up prose is this long on average, so there is always enough text.
_CHARACTERS_PER_TOKEN = 8


def run_sweep(settings: Settings, sweep: Sweep) -> Iterator[Frontier]:
    """Loads the model and checks the input at once. Each row is measured as it is read."""
    path = sweep.prompt_file or sweep.chat_prompt_file
    text = read_prompt(path) if path else None
    host = Host()
    source = host.find(settings)
    frontiers = list(sweep.within(source.context).frontiers())
    end = frontiers[-1]
    if source.context and end > source.context:
        log.warning("%d tokens is past the model's context of %d", end, source.context)

    tokenizer = load_tokenizer(source)
    model, most_bytes = host.prepare(source, settings)
    runner = model.runner

    if text is None:
        text = prose.passage(_CHARACTERS_PER_TOKEN * end, seed=0)
    if sweep.chat_prompt_file:
        template = load_template(tokenizer, settings.chat_template)
        chats = ChatFormat(tokenizer, vocabulary=runner.vocabulary, think=False, template=template)
        messages = (Message("system", sweep.system),) if sweep.system else ()
        tokens = list(chats.prompt(Chat((*messages, Message("user", text)))).tokens)
    else:
        tokens = tokenizer.encode_document(text)
    if len(tokens) < end:
        raise BenchError(
            f"{path} makes {len(tokens):,} tokens, {end - len(tokens):,} short of the last frontier"
            f" at {end:,}; use a longer file, or --ctx-max {len(tokens)}"
        )

    memory.draw(most_bytes, model.weight_bytes, settings)
    host.calibrate(runner)
    memory.wire()
    return walk(runner, tokens, frontiers, sweep.gen_tokens, settings.prefill_chunk)
