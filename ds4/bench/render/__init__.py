"""Shows reports, as HTML in `page.py`, as text in `terminal.py`, and to share in `markdown.py`."""
