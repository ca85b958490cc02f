"""Tries lm-eval, LangGraph and pydantic-ai against a real server. Start at `__main__`.

The `use_` modules run in the frameworks' own environment, so they import nothing of ds4.
"""
