from playwright.sync_api import expect

from tests.server.deployment import deploy
from tests.support.script import Script
from tests.support.templates import Template

CODE = 'if a < b:\n\n    print("<b>&amp;</b>")'
DOCUMENT = f"""# Title

Some **bold**, *slanted*, ~~struck~~ and `x < y` text &copy; in setup.py.

3. three

4. four
   - inner

```python
{CODE}
```

| Left | Right |
| --- | ---: |
| a | b |

> quoted

[unused]: mailto:someone@localhost

Underlined
---

***

    indented\r\n\r\nThe end.
"""

# Every address is relative or built on the test's own server.
MARKUP = """<img src="/seen" onerror="document.title='run'"><script>document.title='run'</script>

![a cat](ORIGIN/seen.png) [web](ORIGIN/health) [mail](mailto:someone@localhost)
[script](javascript:document.title='run') [spelt](&#106;avascript:void(0)) [relative](/seen)
[data](data:text/html,x) ![inline](data:image/png;base64,AAAA) <javascript:void(0)> [empty]()

```"><img/src=/seen>
<style>*{display:none}</style>
```
"""

RENDER = """async (text) => {
    const { MarkdownView } = await import("./page/markdown.js");
    const view = new MarkdownView();
    view.finish(text);
    turns.append(view.node);
}"""


def test_a_reply_is_markdown_and_what_is_not_stays_text(visit, tiny_model):
    hostile = MARKUP.split("\n")[0]
    script = Script(answer=(DOCUMENT[:150], DOCUMENT[150:], hostile))
    plain = Template("{% for m in messages %}{{ m.content }}{% endfor %}:")
    with deploy(tiny_model(script=script, template=plain)) as deployment:
        user = visit(deployment.url)
        user.ask(f"**{hostile}**")
        expect(user.page.locator("#model")).not_to_be_empty()
    expect(user.page.get_by_role("switch")).to_be_hidden()
    assert user.questions.text_content() == f"**{hostile}**"
    expect(user.answers).to_contain_text(hostile)
    expect(user.answers).to_contain_text("©")
    expect(user.page.locator("#turns :is(img, script, a, b)")).to_have_count(0)
    for selector, text in {
        "h1": "Title",
        "h2": "Underlined",
        "strong": "bold",
        "em": "slanted",
        "s": "struck",
        "p > code": "x < y",
        "ol[start='3'] ul > li": "inner",
        "td.align-right": "b",
        "blockquote": "quoted",
    }.items():
        assert user.answers.locator(selector).all_text_contents() == [text]
    user.answers.locator("figure", has_text="python").get_by_role("button").click()
    expect(user.button("Copied")).to_be_visible()
    assert user.page.evaluate("navigator.clipboard.readText()") == CODE


def test_images_are_not_loaded_and_links_are_web_or_mail(visit, talker):
    user = visit(talker.url)
    user.page.evaluate(RENDER, MARKUP.replace("ORIGIN", talker.url))
    links = user.page.locator("#turns a").evaluate_all("(all) => all.map((a) => [a.text, a.href])")
    assert links == [
        ["Image: a cat", f"{talker.url}/seen.png"],
        ["web", f"{talker.url}/health"],
        ["mail", "mailto:someone@localhost"],
    ]
    expect(user.page.locator("#turns :is(img, script, style)")).to_have_count(0)
    assert user.page.title() == "ds4"
    assert all(r.url.startswith(talker.url) and "seen" not in r.url for r in user.requests)


def test_streaming_shows_what_a_whole_parse_would_and_its_work_does_not_grow(visit, talker):
    page = visit(talker.url).page
    differences = page.evaluate(
        """async (text) => {
            const { MarkdownView } = await import("./page/markdown.js");
            const streamed = new MarkdownView();
            const differences = [];
            for (let end = 0; end <= text.length; end++) {
                const whole = new MarkdownView();
                whole.finish(text.slice(0, end));
                streamed.grow(text.slice(0, end));
                if (!streamed.node.isEqualNode(whole.node)) differences.push(text.slice(0, end));
            }
            return differences;
        }""",
        DOCUMENT,
    )
    assert differences == []

    made, first_block_stayed = page.evaluate(
        """async (text) => {
            const { MarkdownView } = await import("./page/markdown.js");
            const view = new MarkdownView();
            const made = [];
            const create = document.createElement.bind(document);
            document.createElement = (tag) => (made[made.length - 1]++, create(tag));
            let first;
            for (let copies = 1; copies <= 30; copies++) {
                made.push(0);
                view.grow(text.repeat(copies));
                first ??= view.node.firstChild;
            }
            view.finish(text.repeat(30));
            return [made.slice(0, -1), view.node.firstChild === first];
        }""",
        DOCUMENT,
    )
    assert made[-1] == made[1] > 0
    assert first_block_stayed
