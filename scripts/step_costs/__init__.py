"""Counts what a decode step would cost on Metal, for ds4 and for mlx-lm, on any Linux machine.

`python -m scripts.step_costs` prints the table. `meter.py` has the counting rules, `engines.py`
runs each engine under the meter, and `models.py` has the models.
"""
