"""Engine mode: prefill and decode rates over context lengths. Start at `run.py`."""
