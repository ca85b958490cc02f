"""One model on several machines. Rank 0 runs the engine, and the others repeat what it does."""
