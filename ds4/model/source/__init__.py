"""Finds a model's files, in a folder or on the hub, and reads what they say. Start at `folder`."""
