"""What chats need beyond the weights: a template, and the names that clients ask for."""

import logging
from importlib.resources import files
from typing import Any

log = logging.getLogger(__name__)

ALIASES = ("deepseek-v4-flash", "deepseek-chat", "deepseek-reasoner")
"""As on DeepSeek's own API."""


def choose_template(shipped: Any) -> Any:
    """DeepSeek ships no template, and conversions a stub without tools or our thinking switch."""
    if all(word in str(shipped) for word in ("tool_calls", "enable_thinking")):
        return shipped
    if shipped:
        log.info("The model's chat template lacks tools or enable_thinking; using the built-in one")
    return files(__package__).joinpath("chat_template.jinja").read_text(encoding="utf-8")
