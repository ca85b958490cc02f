"""How much a client may ask for. Each is far above what a coding agent needs."""

import math

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 2_000_000
"""In one body, keys included. Each takes many times more memory than its spelling."""
MAX_STRUCTURES = 500_000
"""Of those values, the strings, arrays and objects. No other thread runs while they are parsed."""
MAX_UPLOAD_SECONDS = 120.0
MAX_UPLOAD_PAUSE_SECONDS = 20.0

MAX_HELD_BYTES = 160 * 2**20
"""The weights of all open requests. A weight estimates the memory of a body once it is parsed."""
HEAVY_BYTES = 4 * 2**20
"""A request that weighs more is heavy."""
KEPT_FOR_LIGHT_BYTES = 32 * 2**20
"""The part of MAX_HELD_BYTES that heavy requests may not use. The heaviest body fits the rest."""
PREPARED_AT_ONCE = {64 * 2**10: 4, HEAVY_BYTES: 2, math.inf: 1}
"""For each class of requests: its greatest weight, and its number of worker threads."""

MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_CHOICES = 128
MAX_INPUTS = 16_384
"""Texts to embed, or documents to rerank."""
MAX_EMBEDDED_NUMBERS = 2048 * 4096
"""In all the vectors of one reply."""

MAX_OPEN_REPLIES = 512
"""Running or waiting. Each choice is one."""
MAX_CONNECTIONS = 1024
"""Or half the process's limit on open files, if that is less."""

MAX_BACKLOG = 8192
"""Events, of which a token is one or two, that may wait for a client that is not reading."""
MAX_STALL_SECONDS = 300.0
"""How long a write may wait for such a client."""
