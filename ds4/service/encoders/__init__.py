"""Embeddings and reranking. Start at `service`; `inputs` turns texts into a model's tokens."""
