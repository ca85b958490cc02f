"""Runs a multiple-choice task and a perplexity task from local files. Takes a URL and a folder."""

import json
import sys
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

TASKS: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "choice": (
        [
            {"text": "The capital of France is", "choices": ["Paris", "a banana"], "answer": 0},
            {"text": "Two plus two equals", "choices": ["purple rain", "four"], "answer": 1},
        ],
        {
            "output_type": "multiple_choice",
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc"}],
        },
    ),
    "perplexity": (
        [{"text": "The river runs north through the valley, and meets the sea at Tromsø."}],
        {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
        },
    ),
}
scored: list[dict[str, Any]] = []


class Recording(LocalCompletionsAPI):
    """lm-eval's own client, which also notes each continuation and the score that it read."""

    def _loglikelihood_tokens(self, requests: Any, **options: Any) -> Any:
        results = super()._loglikelihood_tokens(requests, **options)
        for (_, context, continuation), (logprob, _) in zip(requests, results, strict=True):
            scored.append({"context": context, "continuation": continuation, "logprob": logprob})
        return results


def main(url: str, model: str) -> None:
    folder = Path("tasks").absolute()
    folder.mkdir()
    for name, (documents, definition) in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, documents)))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task = {"task": name, "test_split": "test", **source, **definition}
        (folder / f"{name}.yaml").write_text(json.dumps(task))  # JSON is YAML too.
    client = Recording(model=model, base_url=f"{url}/v1/completions", batch_size=2, timeout=3600)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    report = simple_evaluate(client, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)
    metrics = {
        metric["metric"]: report["results"][name][f"{metric['metric']},none"]
        for name, (_, definition) in TASKS.items()
        for metric in definition["metric_list"]
    }
    print(json.dumps({"metrics": metrics, "scored": scored}))


if __name__ == "__main__":
    main(*sys.argv[1:])
