"""How much a client may ask for. Each is far above what a coding agent needs."""

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 2_000_000
"""In one body, keys included. Each takes many times more memory than its spelling."""

MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_CHOICES = 128

MAX_OPEN_REPLIES = 512
"""Running or waiting. Each choice is one."""
MAX_CONNECTIONS = 1024
"""Or half the process's limit on open files, if that is less."""

MAX_BACKLOG = 8192
"""Events, of which a token is one or two, that may wait for a client that is not reading."""
MAX_STALL_SECONDS = 300.0
"""How long a write may wait for such a client."""
