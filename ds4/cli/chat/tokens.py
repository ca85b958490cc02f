"""--dump-tokens: the prompt as the model would get it."""

from ds4.chat.conversation import Chat
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.template import load_template
from ds4.cli.chat.screen import Screen
from ds4.model.architectures.towers.prompts import find_image_family
from ds4.model.source.find import find_for
from ds4.model.source.tokenizer import load_tokenizer
from ds4.settings import Settings


def dump_tokens(settings: Settings, chat: Chat) -> None:
    """Loads no weights."""
    source = find_for(settings, settings.model)
    tokenizer = load_tokenizer(source)
    vision = find_image_family(source, tokenizer)
    template = load_template(tokenizer, settings.chat_template)
    chats = ChatFormat(
        tokenizer, vocabulary=tokenizer.size, think=settings.think, template=template, vision=vision
    )
    lines = (f"{id}\t{_spelling(chats.token_bytes(id))}\n" for id in chats.prompt(chat).tokens)
    Screen().answer("".join(lines))


def _spelling(data: bytes) -> str:
    try:
        return repr(data.decode())
    except UnicodeDecodeError:
        return repr(data)
