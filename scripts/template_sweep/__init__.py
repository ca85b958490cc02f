"""Plays a model on each chat template in a folder, and reports what works.

    python -m scripts.template_sweep [FOLDER]

`vocabulary.py` makes up a tokenizer for a template, and `checks.py` holds the conversations.
"""
