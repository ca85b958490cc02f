"""Chats into prompts, and generated tokens into replies. Nothing here touches MLX.

Start at `format.ChatFormat`. `prompt` renders a chat and `encoding` tokenizes it. `output` and
`tools` read the reply, `grammar` constrains it, and `discovery` learns a template at load.
`images` turns pictures into rows of a prompt.
"""

import os

# ds4 does not use PyTorch, so transformers need not warn on stderr that it is missing.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
