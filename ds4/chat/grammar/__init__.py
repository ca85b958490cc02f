"""Holds a reply to a JSON schema, a tool's format, or a custom tool's grammar.

Start at `rules`, which compiles a request's grammars. `constraint` applies them to one reply.
"""
