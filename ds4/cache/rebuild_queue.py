"""The next prompts to prefill while no request needs the model.

A job holds no model state. Its progress is a checkpoint in the store, where any request finds it,
so pausing or dropping a job loses nothing.
"""

from ds4.cache.messages import Rebuild
from ds4.tokens import Tokens, common_prefix, starts_with

MOST_JOBS = 16


class RebuildQueue:
    def __init__(self) -> None:
        self._jobs: list[Rebuild] = []

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def oldest(self) -> Rebuild:
        return self._jobs[0]

    def add(self, job: Rebuild) -> None:
        """It replaces its conversation's older jobs. A full queue drops its shortest job."""
        self._jobs = [
            older
            for older in self._jobs
            if not any(starts_with(job.prompt, keys) for keys in (older.prefix.keys, older.prompt))
        ]
        self._jobs.append(job)
        if len(self._jobs) > MOST_JOBS:
            self._jobs.remove(min(self._jobs, key=lambda job: len(job.prefix)))

    def drop_oldest(self) -> None:
        self._jobs.pop(0)

    def branch_points(self, keys: Tokens) -> list[int]:
        """Where each job's prefix leaves these keys."""
        return [common_prefix(keys, job.prefix.keys) for job in self._jobs]
