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
    view.node.id = "shown";
    document.body.append(view.node);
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
    links = user.page.locator("#shown a").evaluate_all("(all) => all.map((a) => [a.text, a.href])")
    assert links == [
        ["Image: a cat", f"{talker.url}/seen.png"],
        ["web", f"{talker.url}/health"],
        ["mail", "mailto:someone@localhost"],
    ]
    expect(user.page.locator("#shown :is(img, script, style)")).to_have_count(0)
    assert user.page.title() == "ds4"
    assert all(r.url.startswith(talker.url) and "seen" not in r.url for r in user.requests)


def test_streaming_shows_what_a_whole_parse_would_and_its_work_does_not_grow(visit, talker):
    page = visit(talker.url).page
    differences = page.evaluate(
        """async (text) => {
            const { MarkdownView } = await import("./page/markdown.js");
            const streamed = new MarkdownView();
            const differences = [];
            // A span may come and go with the colours of code.
            const shape = (view) => view.node.innerHTML.replace(/<\\/?span[^>]*>/g, "");
            for (let end = 0; end <= text.length; end++) {
                const whole = new MarkdownView();
                whole.finish(text.slice(0, end));
                streamed.grow(text.slice(0, end));
                if (shape(streamed) !== shape(whole)) differences.push(text.slice(0, end));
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


AS_WRITTEN = r"""
2*3*4 = 24
a*b*c
2**10 and 3**2
x**2 + y**2 = z**2
(a+b)*(c+d)*e and a[i]*b[j]*c
2 * 3 * 4, 2*-3*4 and 0.5*.5*2
π*r*r, 长*宽*高 and 5%*2*n
f(*args, **kwargs) and g(*a, **b)
*.py,*.js and src/**/*.py or lib/**/*.js
/* one */ x /* two */ y /*three*/
COUNT(*), SUM(*) and "*" or "*"
snake_case_names and other_names_
__init__.py, __name__ == "__main__" and __FILE__
_config_.yml, self._a or b_ and {a}_{1} {b}_{2}
handlers[i]() and table[0](x)
C:\Users\me\.config\_cache\*.txt
C:\Program Files\(x86)\$Recycle.Bin\#1\
\\server\share\_old and %APPDATA%\.minecraft and ..\..\_build
\d+\.\d+ and a\\b and \{x\} and \[1\]
$5 and $10
$5-$10, $5/$6 and $1,000.50 or $2k
US$ 5 and US$ 10, R$5 and R$10
5$ or 10$, 5 $ or 10 $, $ 5 + $ 10, from $5 to 10$
Cost ($), price ($), "$" and "$", $ or $
$HOME/$USER, $PATH:$HOME, ${a}${b}, $(date)$(id), $1 $2, $a=$? and $HOME\bin;$(x)
cheap is $, dear is $$ and dearer than that is $$ or $$$
<b>bold</b> <br> <span class="x">$</span> <!-- note -->
so \(a_{1} *b* \\ \{c
""".strip().split("\n")

MARKED_UP = {
    "*a* **b** ***c*** _d_ __two words__": (
        "<em>a</em> <b>b</b> <em><b>c</b></em> <em>d</em> <b>two words</b>"
    ),
    "**2*3*4 = 24** and *a*b*": "<b>2*3*4 = 24</b> and <em>a*b</em>",
    "**2**10** (**x**), **GPU**s": "<b>2**10</b> (<b>x</b>), <b>GPU</b>s",
    "**a**/**b** **.env** **src/**": "<b>a</b>/<b>b</b> <b>.env</b> <b>src/</b>",
    "这是**重点：**内容": "这是<b>重点：</b>内容",
    "**$5** or **$10**": "<b>$5</b> or <b>$10</b>",
    r"\*a\* snake\_case \$5": "*a* snake_case $5",
    "one\ntwo\\\nthree": "one<br>two\\<br>three",
    "`$x$ and \\(y\\)`": "<code>$x$ and \\(y\\)</code>",
}

PARAGRAPHS = """async (texts) => {
    const { MarkdownView } = await import("./page/markdown.js");
    return texts.map((text) => {
        const view = new MarkdownView();
        view.finish(text);
        const { textContent, childElementCount, innerHTML } = view.node.firstChild;
        return { text: childElementCount ? innerHTML : textContent, html: innerHTML };
    });
}"""


def test_arithmetic_names_paths_and_prices_come_out_as_written(visit, talker):
    page = visit(talker.url).page
    assert [shown["text"] for shown in page.evaluate(PARAGRAPHS, AS_WRITTEN)] == AS_WRITTEN
    marked_up = page.evaluate(PARAGRAPHS, list(MARKED_UP))
    assert [shown["html"].replace("strong>", "b>") for shown in marked_up] == [*MARKED_UP.values()]


def test_a_list_keeps_its_numbers(visit, talker):
    page = visit(talker.url).page
    page.evaluate(RENDER, "1969. Moon\n1989. Wall\n1. Again")
    numbers = page.locator("#shown li").evaluate_all("(all) => all.map((item) => item.value)")
    assert numbers == [1969, 1989, 1]


def test_cells_break_lines_and_keep_bars_and_tasks_have_boxes(visit, talker):
    page = visit(talker.url).page
    table = "| a | b | c |\n|-|-|-|\n| 1<br>2<BR />3 | `x | y` | `<br>` |\n"
    table += "|$5|$10|$$|\n| $$ | ok | $$ |"
    page.evaluate(RENDER, f"{table}\n\n- [x] done\n- [ ] **open**\n- [y] other\n\n[x] no list")
    cells = ["1\n2\n3", "x | y", "<br>", "$5", "$10", "$$", "$$", "ok", "$$"]
    assert page.locator("#shown td").all_inner_texts() == cells
    assert [box.is_checked() for box in page.locator("#shown input").all()] == [True, False]
    assert page.locator("#shown li").all_text_contents() == [" done", " open", "[y] other"]
