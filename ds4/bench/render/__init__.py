"""Shows reports, as HTML in `page.py` and as text in `terminal.py`."""
