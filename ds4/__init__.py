"""A chat server and inference engine for Apple Silicon, on MLX.

The names below are the whole public API. Every module under `ds4` is internal.
"""

from ds4.api import Chunk, Model, Options, Reply, load
from ds4.errors import ContextOverflowError, Ds4Error, EngineError, ModelError, RequestError

__all__ = [
    "Chunk",
    "ContextOverflowError",
    "Ds4Error",
    "EngineError",
    "Model",
    "ModelError",
    "Options",
    "Reply",
    "RequestError",
    "load",
]
