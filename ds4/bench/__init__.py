"""The ds4-bench command. Start at `cli.py`.

Against a server, `harness` runs the `suites` through the `client`, and `render` shows the
`report`. `versus` does so for ds4 and mlx_lm.server. With no server, `engine` times the
model alone.
"""
