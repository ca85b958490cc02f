"""A model's files: where they are, and what they say.

`find.find_model` turns a folder or a hub name into a `source.ModelSource`. Every other layer takes
that object in place of a path.
"""
