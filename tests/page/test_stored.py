import json

from playwright.sync_api import expect

from tests.released.samples import recorded

FILL_STORAGE = """({local, session}) => {
    localStorage.clear();
    Object.assign(localStorage, local);
    Object.assign(sessionStorage, session);
}"""


def test_what_release_1_stored_opens_whole(visit, talker):
    stored = recorded("page")
    turns = json.loads(stored["local"]["ds4.conversation"])["turns"]
    user = visit(f"{talker.url}/health")
    user.page.evaluate(FILL_STORAGE, stored)
    user.page.goto(talker.url)
    expect(user.questions).to_have_text(["First", "Second"])
    expect(user.figures.first).to_contain_text(f"{turns[1]['timings']['predicted_n']} tokens")
    expect(user.message).to_have_value("A draft")
    expect(user.page.get_by_label("Theme")).to_have_value("dark")

    user.ask("Third")
    sent = user.last_body
    assert user.last_history == ["Be brief.", *(turn["content"] for turn in turns), "Third"]
    assert sent["messages"][2]["reasoning_content"] == turns[1]["reasoning"]
    assert (sent["temperature"], sent["enable_thinking"]) == (0, False)

    user.page.reload()
    expect(user.questions).to_have_text(["First", "Second", "Third"])
    expect(user.titles).to_have_text(["First"])
    expect(user.message).to_have_value("")
