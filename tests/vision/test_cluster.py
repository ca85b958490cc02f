"""A vision model on two ranks."""

import base64
import io

import pytest
from openai import BadRequestError, OpenAI
from PIL import Image

from tests.cluster.ranks import PATIENCE, SERVER, by_hand


def test_a_cluster_serves_text_and_says_why_it_cannot_see(vision_model, tmp_path):
    model, file = vision_model("smolvlm"), io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    with (
        by_hand(tmp_path, *SERVER, "--model", model.path) as (leader, _),
        OpenAI(base_url=f"{leader.url()}/v1", api_key="none", timeout=PATIENCE) as client,
    ):

        def ask(content):
            messages = [{"role": "user", "content": content}]
            return client.chat.completions.create(model="any", messages=messages)

        assert ask("Hello").choices[0].message.content == model.script.answer_text
        with pytest.raises(BadRequestError, match="vision tower in a cluster"):
            ask([{"type": "image_url", "image_url": {"url": url}}])
