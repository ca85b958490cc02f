import io
from base64 import b64decode

import PIL.Image
from playwright.sync_api import expect

from tests.server.deployment import ANSWER, deploy
from tests.support.pictures import data_url, drawn, noise, saved

HAND_OVER = """([type, name, mime, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: mime }));
    const event = new Event(type, { bubbles: true, cancelable: true });
    message.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


def choose(user, *files):
    with user.page.expect_file_chooser() as chooser:
        user.button("Attach").click()
    chooser.value.set_files(
        [dict(zip(("name", "mimeType", "buffer"), f, strict=True)) for f in files]
    )


def test_images_and_text_come_by_button_paste_and_drop(visit, vision_model):
    picture = saved(noise(1))
    with deploy(vision_model("qwen3_5")) as seer:
        user = visit(seer.url)
        code = "Привет\r\n```\r\n".encode("utf-8-sig")
        choose(user, ("a.md", "text/markdown", code), ("broken.png", "image/png", picture[:30]))
        expect(user.notice).to_contain_text("broken.png was not attached: it is damaged")
        user.page.evaluate(HAND_OVER, ["paste", "noise.png", "image/png", list(picture)])
        expect(user.button("Remove noise.png")).to_be_visible()
        user.page.evaluate(HAND_OVER, ["drop", "b.txt", "", list(b"Dropped")])
        expect(user.button("Remove b.txt")).to_be_visible()
        user.page.reload()
        user.button("Remove b.txt").click()
        user.ask("Look")
        parts = [
            {"type": "image_url", "image_url": {"url": data_url(picture)}},
            {"type": "text", "text": "a.md:\n````\nПривет\n```\n````\n\nLook"},
        ]
        assert user.last_history == [parts]

        user.page.reload()
        expect(user.page.get_by_alt_text("noise.png")).to_have_js_property("naturalWidth", 96)
        user.ask("Again")
        assert user.last_history == [parts, ANSWER, "Again"]

        # A format that the server lacks is converted, and a large image is scaled down.
        choose(
            user,
            ("big.bmp", "image/bmp", saved(drawn("red", size=(4000, 2000)).convert("P"), "BMP")),
        )
        source = user.page.get_by_alt_text("big.bmp").get_attribute("src")
        scaled = PIL.Image.open(io.BytesIO(b64decode(source.split(",")[1])))
        assert (scaled.format, scaled.size) == ("JPEG", (2828, 1414))
        user.page.close()


def test_a_message_waits_for_a_file_that_is_still_being_read(visit, talker):
    user = visit(talker.url)
    user.message.fill("Look")
    drop_and_send = f"(file) => (({HAND_OVER})(file), composer.requestSubmit())"
    user.page.evaluate(drop_and_send, ["drop", "a.bin", "", [255]])
    expect(user.notice).to_contain_text("a.bin was not attached")
    user.page.evaluate(drop_and_send, ["drop", "b.txt", "", list(b"Dropped")])
    expect(user.answers).to_have_text([ANSWER])
    assert user.last_history == ["b.txt:\n```\nDropped\n```\n\nLook"]


def test_a_file_that_cannot_be_sent_is_refused_by_name(visit, talker):
    user = visit(talker.url)
    expect(user.page.get_by_role("status")).to_have_text("Ready")
    causes = {
        ("cat.png", "image/png", saved(noise(1))): "cannot see images",
        ("old.txt", "text/plain", "Tromsø".encode("latin-1")): "it is not UTF-8 text",
        ("wide.txt", "text/plain", "Привет".encode("utf-16-le")): "it is not UTF-8 text",
        ("empty.txt", "text/plain", b""): "it is empty",
        ("huge.log", "text/plain", b"x" * (2**21 + 1)): "it is larger than 2 MB",
    }
    choose(user, *causes)
    lines = user.notice.locator("span").text_content().splitlines()
    for line, ((name, *_), cause) in zip(lines, causes.items(), strict=True):
        assert line.startswith(f"{name} was not attached")
        assert cause in line
    expect(user.page.locator("#composer li")).to_have_count(0)
