"""The ds4 command without a subcommand: one answer, or a chat in the terminal."""
