"""Requests in, one event stream out. Every API translates to this.

Start at `service`, the door to one chat model. `models` decides which models are loaded, and
`encoders` serves embeddings and reranking.
"""
