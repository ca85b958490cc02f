"""The ds4 and ds4-server commands, which start at `main` and `serve`. `options` has their flags."""
