"""The live cache: what each layer holds for one running sequence. Start at `cache`."""
