"""Many clients against a real server for a long time, with every answer checked."""

import os

# Before numpy loads. Its threads spin while they wait, which would starve the server.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
