"""Keeps what the model has computed, so that a later prompt resumes from it.

Start at `prefix_cache`, the only door to the three parts: the `checkpoint_store` in memory, the
`rebuild_queue` of next prompts to prefill, and the `disk` tier. A running sequence's live cache is
in `ds4.model.state`.
"""
