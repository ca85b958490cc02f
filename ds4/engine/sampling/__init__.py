"""Turns logits into tokens, each by its own request's settings. Start at `sampler`."""
