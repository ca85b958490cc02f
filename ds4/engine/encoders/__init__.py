"""Runs embedding models and rerankers. `engine` batches, and `turns` fits that between steps."""
