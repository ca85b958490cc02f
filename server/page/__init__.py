"""The chat page at /: static files, which `routes.py` serves as they are.

Start at `main.js`. `state/` holds all that the page knows and every action that changes it,
`storage/` keeps that in the browser, and `frame/` and `turns/` draw it.
"""
