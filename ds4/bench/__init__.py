"""The ds4-bench command."""
