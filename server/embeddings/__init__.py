"""Embeddings and reranking over HTTP. Start at `routes`; `work` runs them off the event loop."""
