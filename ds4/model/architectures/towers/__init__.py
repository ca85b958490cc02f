"""Vision towers, which turn pixels into rows for a language model. Start at `loading.py`.

`tower.py` has what the families share, and each other module is one family.
"""
