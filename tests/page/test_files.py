import pytest

from ds4.server.page.routes import FILES


def test_the_page_may_reach_only_its_own_server(talker):
    response = talker.http.get("/")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    policy = response.headers["content-security-policy"].split("; ")
    assert "default-src 'none'" in policy
    policy.remove("trusted-types typesetter")
    policy.remove("img-src 'self' data:")
    assert {rule.split(" ", 1)[1] for rule in policy} == {"'none'", "'self'", "'script'"}


def test_head_answers_clients_that_probe_the_root(talker):
    response = talker.http.head("/")
    assert (response.status_code, response.content) == (200, b"")


def test_a_file_is_sent_again_only_if_it_differs(talker):
    known = {"if-none-match": talker.http.get("/page/main.js").headers["etag"]}
    assert talker.http.get("/page/main.js", headers=known).status_code == 304
    assert talker.http.get("/page/api.js", headers=known).content == FILES["api.js"].read_bytes()


@pytest.mark.parametrize("name", ["", "missing.js", "routes.py", "vendor", "%2e%2e/app.py", "%00"])
def test_nothing_else_is_served(talker, name):
    assert talker.http.get(f"/page/{name}").status_code == 404
