"""The subcommands of ds4. Each module has an `add_command`, which `ds4.cli.main` calls."""
