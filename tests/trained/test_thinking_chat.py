"""SmolLM3-3B holds a thinking chat through ds4-server, with a Mac's settings."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx2
import openai
import pytest
from tokenizers import Tokenizer

pytestmark = [pytest.mark.trained, pytest.mark.timeout(1800)]

QUESTIONS = {"What is 17 + 25?": "42", "Now double that.": "84", "Subtract 4 from it.": "80"}
SYSTEM = "Answer in one short sentence. /system_override /think"


@contextmanager
def server(folder):
    flags = ["--model", str(folder), "--port", "0", "--memory-mb", "6000"]
    with subprocess.Popen(
        [sys.executable, "-m", "ds4.cli.serve", *flags],
        env=os.environ | {"DS4_MAC_SETTINGS": "metal" if sys.platform == "darwin" else "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stdout)
            yield next(filter(None, found))[0]
        finally:
            process.terminate()


def wait_for_the_rebuild(url):
    """As a person does who reads the answer before they write again."""
    for _ in range(600):
        time.sleep(1)
        if not httpx2.get(f"{url}/health").json()["cache"]["rebuilds_queued"]:
            return
    pytest.fail("the rebuild never ended")


def test_each_later_turn_computes_only_its_new_message(smollm3_8bit):
    tokenizer = Tokenizer.from_file(str(smollm3_8bit / "tokenizer.json"))
    messages = [{"role": "system", "content": SYSTEM}]
    with server(smollm3_8bit) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        for turn, (question, answer) in enumerate(QUESTIONS.items()):
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(
                model="any",
                messages=messages,
                temperature=0,
                max_tokens=200,
                extra_body={"enable_thinking": True, "thinking_budget": 48},
            )
            message, usage = reply.choices[0].message, reply.usage
            computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
            print(f"{computed} of {usage.prompt_tokens} computed:", message)
            assert message.reasoning_content.strip()
            assert answer in message.content
            assert "think>" not in message.content
            framed = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n"
            assert not turn or computed <= len(tokenizer.encode(framed).ids)
            messages.append({"role": "assistant", "content": message.content})
            wait_for_the_rebuild(url)
