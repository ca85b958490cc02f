"""The networks of embedding models and rerankers. Start at `network`, which is their interface.

`bert` has BERT and XLM-R. `decoders` runs mlx-lm's Qwen3 and Gemma 3 blocks without a cache.
"""
