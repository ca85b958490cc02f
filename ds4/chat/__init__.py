"""Templates, stop ids and reply parsing. Nothing here touches MLX."""

import os

# Else importing transformers warns on stderr that PyTorch is missing, which ds4 does not use.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
