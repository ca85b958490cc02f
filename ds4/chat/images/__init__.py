"""Images in a chat: from a client's bytes to placeholder tokens and pixels.

Start at `placement`. `files` reads and decodes a file, and `families` says how each family of
models scales an image and writes it into a prompt.
"""
