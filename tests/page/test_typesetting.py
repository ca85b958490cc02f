"""Formulas and the colours of code."""

import pytest
from playwright.sync_api import expect

from ds4.server.page.routes import FILES

# Each is a text, with the formulas in it between « and ».
FORMULAS = r"""
Let «\( x^2 \)», «$y_1$», «$ a + b $», «$ n $», «$2*3*4$» and the «$n$»th cost $5 or «$\$6$».
~
From $5, with «$f'(x)$», («$-1$»), «$[0, 1)$», «$x > 5%$» and 设«$x$»为 «$\vec{v} \ne \sqrt{2}$».
~
So «\[ \frac{a}{b} \]» and «$$E = mc^2$$» hold, in **«$z$»** too.
~
«$$
a
- b
=
c \label{one}
$$»
~
Then:
«\[
\begin{aligned} a &= 1 \\[2pt]
+ b &= 2 \end{aligned}
\]».
~
We get «$$
x
+ y
$$»
~
«\begin{align*}
a &= b \\
c &= d
\end{align*}»
~
1. First «$a_1$»
   «$$
   b_1
   - c
   $$»
2. Second «\(\pmb{d}\)»
~
| «$|x|$» | b |
|---|---|
| «$P(A|B)$» | «\(\|v\|\)» |
""".strip().replace("\n~\n", "\n\n")
DOCUMENT = FORMULAS.replace("«", "").replace("»", "")
SOURCES = [piece.split("»")[0].replace("\n   ", "\n") for piece in FORMULAS.split("«")[1:]]

CODE = """@cache
def area(r: float) -> str:  # <b>&amp;</b>
    return f"{3.14 * r} 'm'" + str(None)
"""

# `jobs` lists what the worker was given, and `settled` waits for all of it.
STAGE = """async () => {
    const { MarkdownView } = await import("./page/markdown.js");
    const { typeset } = await import("./page/text/typesetter.js");
    window.jobs = [];
    const post = Worker.prototype.postMessage;
    Worker.prototype.postMessage = function (job) {
        if (job.tex !== "") jobs.push(job);
        post.call(this, job);
    };
    window.settled = async () => {
        for (let seen; seen !== jobs.length; ) {
            seen = jobs.length;
            await typeset({ kind: "formula", tex: "" });
        }
    };
    window.view = new MarkdownView();
    const stage = document.createElement("article");
    stage.style.cssText = "position: fixed; inset: 0; margin: 0; padding: 1.5rem; overflow: auto";
    Object.assign(stage.style, { zIndex: 99, background: "var(--page)" });
    stage.id = "stage";
    stage.append(view.node);
    document.body.append(stage);
}"""


@pytest.fixture
def user(visit, talker):
    user = visit(talker.url)
    user.page.evaluate(STAGE)
    return user


def show(page, text):
    page.evaluate("(text) => view.finish(text)", text)


def test_formulas_are_typeset_wherever_they_stand(user, talker):
    page = user.page
    show(page, DOCUMENT)
    sources = page.locator(".formula").evaluate_all("(all) => all.map((f) => f.dataset.source)")
    assert sources == SOURCES
    expect(page.locator(".formula .katex")).to_have_count(len(SOURCES))
    expect(page.locator("#stage :is(li, td, th) .katex")).to_have_count(6)
    expect(page.locator("#stage :is(ul, h1, h2)")).to_have_count(0)
    assert page.evaluate("document.fonts.load('1em KaTeX_Main').then((found) => found.length)")
    # An arrow takes its width from a style attribute, which the page's policy would refuse.
    assert page.locator(".formula svg[style]").first.evaluate("(svg) => svg.style.width")
    assert all(request.url.startswith(talker.url) for request in user.requests)


def test_each_library_is_loaded_when_first_needed(user):
    page, asked = user.page, []
    page.context.on("request", lambda request: asked.append(request.url))
    show(page, "Plain, for $5.\n\n```\nno language\n```")
    assert page.workers == []
    show(page, f"```python\n{CODE}```")
    expect(page.locator(".hljs-keyword").first).to_have_text("def")
    assert page.locator("#stage code").text_content() == CODE.rstrip()
    assert any("highlight" in url for url in asked)
    assert not any("katex" in url for url in asked + [r.url for r in user.requests])


def test_a_wrong_or_unfinished_formula_is_as_written_and_none_reaches_out(user):
    page = user.page
    wrong = [r"$\frac{a$", r"\(\nosuch_1 *a* \\ b\)", "$$\na^\n$$", "\\[\n- a_1 \\\\\n= *b*"]
    links = r"$\href{/seen}{a} \includegraphics{/seen} \htmlId{a}{b} \text{<img src='/seen'>}$"
    show(page, "\n\n".join([*wrong, links]))
    expect(page.locator(".katex")).to_contain_text("<img")
    assert page.locator("#stage p").all_inner_texts()[:-1] == wrong
    expect(page.locator("#stage :is(a, img, [href], [src], [id])")).to_have_count(0)


def test_streaming_typesets_each_formula_once_and_never_takes_one_back(user):
    page = user.page
    show(page, "$0$")
    expect(page.locator(".katex")).to_have_count(1)
    counts = page.evaluate(
        """async (text) => {
            jobs.length = 0;
            const counts = [];
            for (let end = 1; end <= text.length; end++) {
                const before = jobs.length;
                view.grow(text.slice(0, end));
                await new Promise(queueMicrotask);
                if (jobs.length > before) await settled();
                counts.push(view.node.querySelectorAll(".katex").length);
            }
            view.finish(text);
            await settled();
            return counts;
        }""",
        f"Pay $5-$10 to $A$B.\n\n{DOCUMENT}\n",
    )
    assert counts == sorted(counts)
    assert counts[-1] == page.evaluate("jobs.length") == len(SOURCES)


def test_colouring_a_growing_block_costs_a_fixed_multiple_of_its_length(user):
    page, code = user.page, CODE * 120
    read = page.evaluate(
        """async (text) => {
            for (let end = 0; end < text.length; end += 20) {
                view.grow(text.slice(0, end));
                await settled();
            }
            view.finish(text);
            await settled();
            return jobs.reduce((sum, job) => sum + job.text.length, 0);
        }""",
        f"```python\n{code}```",
    )
    # Colouring at every step would read it 270 times.
    assert read < 35 * len(code)
    assert page.locator("#stage code").text_content() == code.rstrip()
    expect(page.locator(".hljs-comment")).to_have_count(120)


def test_hostile_sizes_leave_the_tab_working(user):
    page, code = user.page, CODE * 11_000
    bombs = [
        r"$\def\a#1{\a{#1#1}}\a x$",
        r"$\def\a{" + "x" * 900 + r"\a}\a$",
        "$$" + "{" * 4000 + "x" + "}" * 4000 + "$$",
        r"$\begin{alignedat}{9999999999}a\end{alignedat}$",
    ]
    openers = ["x " + sign * 20_000 for sign in (r"\(", r"\[a", "$a ", "*a", "_a ")]
    parts = [*bombs, *openers, f"```python\n{code}```", r"$\rule{9999em}{9999em}$"]
    show(page, "\n\n".join(parts))
    expect(page.locator("p:last-child .katex")).to_have_count(1)
    assert page.locator("#stage p:last-child").bounding_box()["height"] < 500
    assert page.locator("#stage p").all_text_contents()[: len(bombs)] == bombs
    assert page.locator("#stage code").text_content() == code.rstrip()
    assert 0 < page.locator(".hljs-comment").count() < 1000


def test_a_library_that_hangs_is_stopped_and_the_next_formula_is_typeset(user):
    page = user.page
    trap = """;var plain = self.katex.renderToString;
        self.katex = { renderToString(tex, o) { while (tex === "a"); return plain(tex, o); } };"""
    library = FILES["vendor/katex/katex.min.js"].read_text() + trap
    page.context.route(
        "**/katex.min.js", lambda route: route.fulfill(body=library, content_type="text/javascript")
    )
    show(page, "$a$ and $b$")
    expect(page.locator(".formula:last-child .katex")).to_have_count(1)
    assert page.locator(".formula").first.text_content() == "$a$"


def test_a_selection_is_copied_as_its_source(user):
    page = user.page
    show(page, "Let $x^2$ be\nsmall:\n\n\\[ \\frac{a}{b} \\]")
    expect(page.locator(".katex")).to_have_count(2)
    page.evaluate(
        """() => {
            document.activeElement.blur();
            const numerator = [...view.node.querySelectorAll(".display .mathnormal")].at(-1);
            getSelection().setBaseAndExtent(view.node, 0, numerator, 1);
        }"""
    )
    page.keyboard.press("ControlOrMeta+c")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "Let $x^2$ be\nsmall:\n\n\\[ \\frac{a}{b} \\]"


def test_wide_things_scroll_by_themselves_on_a_phone(user):
    page, wide = user.page, " + ".join(f"x_{{{n}}}" for n in range(40))
    page.set_viewport_size({"width": 360, "height": 700})
    show(page, f"$${wide}$$\n\n- so $\\frac{{{wide}}}{{2}}$\n\n```python\n{wide}\n```")
    expect(page.locator(".katex")).to_have_count(2)
    scrolled = "(node) => (node.scrollLeft = 100, node.scrollLeft)"
    for selector in (".formula.display", "li p", "pre"):
        assert page.locator(f"#stage {selector}").evaluate(scrolled) == 100
    assert page.locator("#stage").evaluate(scrolled) == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_colours_are_distinct_and_legible(user, scheme):
    page = user.page
    page.emulate_media(color_scheme=scheme)
    show(page, f"```python\n{CODE}```")
    expect(page.locator(".hljs-comment")).to_have_count(1)
    background, *colours = page.evaluate(
        """() => {
            const canvas = new OffscreenCanvas(1, 1).getContext("2d");
            const style = (node) => getComputedStyle(node);
            const spans = [...view.node.querySelectorAll("code span")];
            const colours = new Set(spans.map((span) => style(span).color));
            return [style(view.node.firstChild).backgroundColor, ...colours].map((each) => {
                canvas.fillStyle = each;
                canvas.fillRect(0, 0, 1, 1);
                return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
            });
        }"""
    )
    assert len({tuple(colour) for colour in colours}) >= 7
    assert (luminance(background) > 0.5) == (scheme == "light")
    for colour in colours:
        darker, lighter = sorted([luminance(colour), luminance(background)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colour


def luminance(colour):
    """As WCAG defines it."""
    linear = [c / 3294 if c <= 10 else (c / 269 + 0.0521) ** 2.4 for c in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]
