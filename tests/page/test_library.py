"""Conversations are kept, found, renamed, deleted, exported and imported, in any number of tabs."""

import json
import random
from base64 import b64encode

from playwright.sync_api import expect

from tests.server.deployment import ANSWER

MARKUP = "<b>Pears</b> & plums"


def act_on(user, title, action):
    user.button(f"Actions for {title}").click()
    user.button(action).click()


def export(user):
    with user.page.expect_download() as download:
        user.button("Export all").click()
    return download.value.path().read_text()


def import_file(user, data):
    with user.page.expect_file_chooser() as chooser:
        user.button("Import").click()
    chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": data})


def test_conversations_are_listed_searched_renamed_and_deleted_with_undo(visit, talker):
    user = visit(talker.url)
    user.ask("Apples")
    user.ask("And a quince")
    user.message.press("ArrowUp")
    user.editor.fill("And a fig")
    user.editor.press("Enter")
    expect(user.questions).to_have_text(["Apples", "And a fig"])
    user.message.fill("Unsent")
    user.button("New chat").click()
    expect(user.message).to_have_value("")
    user.ask(MARKUP)
    expect(user.titles).to_have_text([MARKUP, "Apples"])

    search = user.page.get_by_label("Search conversations")
    search.fill("QUINCE apples")
    expect(user.titles).to_have_text(["Apples"])
    user.titles.click()
    expect(user.questions).to_have_text(["Apples", "And a quince"])
    expect(user.message).to_have_value("Unsent")
    search.fill("quince plums")
    expect(user.page.get_by_text("Nothing matches.")).to_be_visible()
    search.fill("")

    act_on(user, "Apples", "Rename")
    user.page.keyboard.type("Fruit")
    user.page.keyboard.press("Enter")
    expect(user.page).to_have_title("Fruit · ds4")
    before = export(user)
    act_on(user, MARKUP, "Delete")
    act_on(user, "Fruit", "Delete")
    expect(user.notice).to_contain_text("Deleted 2 conversations")
    expect(user.titles).to_have_count(0)
    expect(user.questions).to_have_count(0)
    user.button("Undo").click()
    expect(user.titles).to_have_text([MARKUP, "Fruit"])
    expect(user.questions).to_have_text(["Apples", "And a quince"])
    assert export(user) == before


def test_an_export_is_imported_whole_and_a_bad_file_changes_nothing(visit, talker):
    user = visit(talker.url)
    note = {"name": "note.txt", "mimeType": "text/plain", "buffer": "Tromsø".encode()}
    user.page.locator("#attach-files").set_input_files(note)
    expect(user.button("Remove note.txt")).to_be_visible()
    user.ask("Apples")
    user.button("Regenerate").click()
    expect(user.page.get_by_text("2 / 2")).to_be_visible()
    expect(user.figures).to_have_count(1)
    text = export(user)
    act_on(user, "Apples", "Delete")
    user.button("Dismiss").click()

    def with_second(change):
        """An archive whose first conversation is good."""
        archive = json.loads(text)
        archive["conversations"] += json.loads(text)["conversations"]
        change(archive["conversations"][1]["messages"])
        return json.dumps(archive).encode()

    remote = [{"name": "cat", "kind": "image", "data": "/health"}]
    for data, cause in [
        (text[:-9].encode(), "it is not valid JSON"),
        (text.encode("utf-16"), "it is not UTF-8 text"),
        (b"null", "it is not an export"),
        (text.replace('"version": 1', '"version": 2').encode(), "version 2, which needs a newer"),
        (with_second(lambda m: m[1].update(content=5)), "[1].messages[1].content must be text"),
        (with_second(lambda m: m[0].update(parent=m[1]["id"])), "parent names no earlier message"),
        (with_second(lambda m: m[0].update(files=remote)), "files[0].data must be an image's"),
    ]:
        import_file(user, data)
        expect(user.notice).to_contain_text(cause)
    expect(user.notice).to_contain_text("chats.json was not imported")

    for _ in range(2):
        import_file(user, text.replace("\n", "\r\n").encode("utf-8-sig"))
        expect(user.notice).to_contain_text("Imported 1 conversation.")
        user.button("Dismiss").click()
    expect(user.titles).to_have_text(["Apples"])
    assert export(user) == text
    assert "Tromsø" in text

    # A file that contradicts a stored conversation is added beside it.
    import_file(user, text.replace("Apples", "Pears").encode())
    expect(user.titles).to_have_count(2)
    assert sorted(user.titles.all_text_contents()) == ["Apples", "Pears"]


def test_tabs_keep_their_own_chats_settings_and_drafts(visit, talker):
    one, two = visit(talker.url), visit(talker.url)
    one.page.get_by_label("Temperature").fill("0.25")
    one.page.get_by_label("System prompt").fill("Be one.")
    two.page.get_by_label("System prompt").fill("Be two.")
    two.page.get_by_label("Top p").fill("0.5")
    one.ask("One")
    two.ask("Two")
    expect(one.titles).to_have_text(["Two", "One"])

    two.titles.last.click()
    expect(two.questions).to_have_text(["One"])
    one.message.fill("Draft of one")
    two.ask("More")
    two.message.fill("Draft of two")
    assert two.last_history == ["Be two.", "One", ANSWER, "More"]
    expect(one.questions).to_have_text(["One", "More"])
    one.page.reload()
    expect(one.message).to_have_value("Draft of one")
    for label, value in {"System prompt": "Be one.", "Temperature": "0.25", "Top p": "0.5"}.items():
        expect(one.page.get_by_label(label)).to_have_value(value)

    act_on(one, "One", "Delete")
    expect(two.notice).to_contain_text("deleted in another tab")
    expect(two.message).to_have_value("Draft of two")


def test_a_full_store_says_so_and_saves_once_there_is_room(visit, talker):
    user = visit(f"{talker.url}/health")
    devtools = user.page.context.new_cdp_session(user.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": talker.url, "quotaSize": 1_000_000})
    user.page.evaluate('localStorage["ds4.conversation"] = localStorage["ds4.unsaved.x"] = "{"')
    user.page.goto(talker.url)

    def archive(name):
        content = b64encode(random.Random(name).randbytes(1_500_000)).decode()
        message = {"id": "m", "parent": None, "role": "user", "content": content, "createdAt": 0}
        conversations = [{"id": name, "title": name, "messages": [message]}]
        return {"format": "ds4-conversations", "version": 1, "conversations": conversations}

    expect(user.message).to_be_enabled()
    import_file(user, json.dumps(archive("Large")).encode())
    expect(user.notice).to_contain_text("was not imported. The browser's storage is full")
    # The refused import may count against the quota for a while.
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": talker.url})
    user.ask("Old")
    export(user)
    user.button("New chat").click()
    expect(user.questions).to_have_count(0)

    # From here on even the smallest write fails.
    user.page.evaluate("""() => {
        const { put } = IDBObjectStore.prototype;
        window.makeRoom = () => void (IDBObjectStore.prototype.put = put);
        IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
    }""")
    user.ask("New")
    expect(user.notice).to_contain_text("storage is full")
    user.button("New chat").click()
    expect(user.questions).to_have_count(0)
    user.ask("Newer")
    expect(user.titles).to_have_text(["Newer", "New", "Old"])
    assert [len(each["messages"]) for each in json.loads(export(user))["conversations"]] == [2] * 3

    user.page.evaluate("makeRoom()")
    act_on(user, "Old", "Delete")
    expect(user.notice).not_to_contain_text("storage is full")
    expect(visit(user.page.url).answers).to_have_text([ANSWER])
