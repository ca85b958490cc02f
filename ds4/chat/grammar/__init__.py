"""Holds a reply to a JSON schema or a tool's format. Start at `rules`."""
