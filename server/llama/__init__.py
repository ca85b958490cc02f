"""The routes of llama-server that have no counterpart in the other APIs."""
