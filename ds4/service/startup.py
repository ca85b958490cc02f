"""Builds a running service from settings."""

import logging
import time
from dataclasses import replace

from ds4.chat.format import ChatFormat
from ds4.chat.prompt.template import load_template
from ds4.engine.build import build_loop, release_thread
from ds4.engine.engine import Engine
from ds4.engine.host import Host
from ds4.engine.loop import StepLoop
from ds4.engine.status import Profile
from ds4.errors import ModelError
from ds4.model.architectures.deepseek_v4.chat import ALIASES
from ds4.model.architectures.deepseek_v4.config import MODEL_TYPE as DEEPSEEK_V4
from ds4.model.architectures.towers.prompts import find_image_family
from ds4.model.source.kind import model_kind
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.service.encoders.service import EncoderService
from ds4.service.info import ModelInfo
from ds4.service.options.defaults import Defaults
from ds4.service.request_log import RequestLog
from ds4.service.service import Service
from ds4.settings import Settings
from ds4.speculate.lookup.sources import SourceBuilder

log = logging.getLogger(__name__)


def start(settings: Settings, host: Host | None = None) -> Service:
    host = host or Host()
    return _start_chat(host.find(settings), settings, host)


def start_any(settings: Settings, host: Host | None = None) -> Service | EncoderService:
    """Like `start`, but the model may also be an embedding model or a reranker."""
    host = host or Host()
    source = host.find(settings)
    if model_kind(source) == "chat":
        return _start_chat(source, settings, host)
    if settings.adapter:
        raise ModelError(f"--adapter is for chat models, and {source.name} is not one")
    return EncoderService(source, settings)


def _start_chat(source: ModelSource, settings: Settings, host: Host) -> Service:
    if settings.pooling:
        raise ModelError(f"--pooling is for embedding models, and {source.name} is not one")
    log.info("Loading %s", source.name)
    tokenizer = load_tokenizer(source)
    template = load_template(tokenizer, settings.chat_template)
    engine, profile = _start_engine(source, settings, host)
    try:
        vision = find_image_family(source, tokenizer) if profile.vision else profile.vision_refusal
        if profile.vision and isinstance(vision, str):
            log.warning("This model serves text only: %s", vision)
            profile = replace(profile, vision=None, vision_refusal=vision)
        chats = ChatFormat(
            tokenizer,
            vocabulary=profile.vocabulary,
            think=settings.think,
            context=profile.context,
            template=template,
            vision=vision,
        )
        request_log = RequestLog(chats, settings.trace)
    except BaseException:
        engine.close()
        raise
    info = ModelInfo(
        **vars(profile),
        name=source.name,
        aliases=ALIASES if profile.architecture == DEEPSEEK_V4 else (),
        created=int(time.time()),
        max_batch=settings.max_batch,
        thinks=chats.thinks,
        can_infill=chats.can_infill,
        thinking=chats.thinker.summary,
        tool_format=chats.capabilities.tools.summary,
        stop_tokens=chats.stop_ids.tokens,
        stop_warnings=chats.stop_ids.warnings,
    )
    log.info("Thinking: %s", chats.thinker.summary)
    log.info("Tool calls: %s", info.tool_format)
    for token in info.stop_tokens:
        log.info("Stop id %d %r, from %s", token.id, token.text, ", ".join(token.sources))
    for warning in info.stop_warnings:
        log.warning("%s", warning)
    defaults = Defaults(info, source.generation, settings)
    log.info("Sampling: %s", defaults.describe())
    sources = SourceBuilder(chats) if "auto" in settings.speculation.types else None
    return Service(engine, chats, info, request_log, defaults, sources)


def _start_engine(source: ModelSource, settings: Settings, host: Host) -> tuple[Engine, Profile]:
    profiles = []

    def build() -> StepLoop:
        loop, profile = build_loop(source, settings, host)
        profiles.append(profile)
        return loop

    return Engine(build, release_thread, settings.step_timeout, host.wait), profiles[0]
