from tests.server.deployment import deploy

CHAT = "/v1/chat/completions"


def test_any_name_gets_the_loaded_model(talker):
    (listed,) = talker.openai.models.list().data
    assert (listed.id, listed.context_length) == (talker.service.info.name, 1024)
    assert talker.http.get("/v1/models/some/other").json() == listed.to_dict()


def test_the_model_shows_its_stop_tokens(talker):
    (token,) = talker.http.get("/v1/models").json()["data"][0]["stop_tokens"]
    assert (token["id"], token["text"]) == (talker.model.token("<|im_end|>"), "<|im_end|>")
    assert "config.json" in token["sources"]


def test_health_gives_the_engines_figures(talker):
    talker.post(CHAT)
    talker.settle()
    status, health = talker.service.status(), talker.http.get("/health").json()
    assert (health["status"], health["requests"]) == ("ok", {"running": 0, "waiting": 0})
    assert health["memory"]["checkpoint_bytes"] == status.checkpoint_bytes > 0
    assert health["memory"]["gpu_bytes"] == status.gpu_bytes
    assert health["tokens"]["forwarded"] == status.forwarded_tokens > 0


def test_a_stopped_engine_is_unhealthy(tiny_model):
    with deploy(tiny_model()) as deployment:
        deployment.service.close()
        response = deployment.http.get("/health")
        assert (response.status_code, response.json()["status"]) == (503, "unhealthy")
        assert deployment.send(CHAT).json()["error"]["type"] == "server_error"


def test_metrics_add_up_to_the_replies(talker):
    before = talker.metrics()
    usages = [talker.post(CHAT, max_tokens=limit)["usage"] for limit in (2, 99, 99)]
    talker.settle()
    after = talker.metrics()

    def grew(name):
        return after[f"ds4_{name}"] - before.get(f"ds4_{name}", 0)

    assert (grew("replies_total:length"), grew("replies_total:stop")) == (1, 2)
    assert grew("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    assert grew("generated_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grew("cached_tokens_total") == cached > 0
    assert grew("first_token_seconds_count") == grew("token_gap_seconds_count") == 3
    status = talker.service.status()
    assert after["ds4_checkpoint_bytes"] == status.checkpoint_bytes
    assert after["ds4_rebuilt_tokens_total"] == status.rebuilt_tokens > 0
