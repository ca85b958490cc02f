"""One model on several machines. Rank 0 runs the engine, and the others repeat what it does.

Start at `serving`, a rank's process. `leader` and `mirror` send the orders that `follower` obeys.
"""
