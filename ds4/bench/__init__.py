"""The ds4-bench command. Start at `cli.py`.

Against a server, `harness` runs the `suites` through the `client`, and `render` shows the
`report`. With no server, `engine` times the model alone.
"""
