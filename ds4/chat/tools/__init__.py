"""The formats in which models call tools."""
