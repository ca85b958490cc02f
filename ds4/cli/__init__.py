"""The ds4 and ds4-server commands."""
