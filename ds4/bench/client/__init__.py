"""Timed requests to any OpenAI-compatible server. Start at `client.py`."""
