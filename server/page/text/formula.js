// A formula: as written, until and unless KaTeX has typeset it.

import { element } from "../dom.js";
import { nodesOf, typeset } from "./typesetter.js";

// A formula gets a new node when the text around it turns out to be bold or a table's heading.
// Remembering the latest ones keeps it from flashing back to its source.
const REMEMBERED = 100;
const remembered = new Map();

let stylesheet;

export class Formula {
  node = element("span", { dir: "ltr" });
  #key;

  async show({ source, tex, display }) {
    const key = `${Boolean(tex)} ${source}`;
    if (key === this.#key) return;
    this.#key = key;
    this.node.className = display ? "formula display" : "formula";
    this.node.dataset.source = source;
    this.node.replaceChildren(source);
    if (!tex) return;
    const markup = remembered.get(key) ?? (await markupOf(key, tex, display));
    if (markup && key === this.#key) this.node.replaceChildren(...nodesOf(markup));
  }
}

async function markupOf(key, tex, display) {
  stylesheet ??= loadStylesheet();
  // KaTeX has no labels, and would take the percent sign of "5%" for the start of a comment.
  const plain = tex.replace(/\\label\{[^{}]*\}/g, "").replace(/(\d ?)%/g, "$1\\%");
  const [markup, isStyled] = await Promise.all([typeset({ kind: "formula", tex: plain, display }), stylesheet]);
  if (!markup || !isStyled) return null;
  remembered.set(key, markup);
  if (remembered.size > REMEMBERED) remembered.delete(remembered.keys().next().value);
  return markup;
}

function loadStylesheet() {
  const href = new URL("../vendor/katex/katex.min.css", import.meta.url);
  const link = document.head.appendChild(element("link", { rel: "stylesheet", href }));
  return new Promise((resolve) => {
    link.onload = () => resolve(true);
    link.onerror = () => {
      link.remove();
      stylesheet = undefined;
      resolve(false);
    };
  });
}

// A selection is copied with the source of each formula that it touches, in place of the glyphs.
document.addEventListener("copy", (event) => {
  const selection = getSelection();
  if (selection.isCollapsed || event.target.matches?.("input, textarea")) return;
  const range = selection.getRangeAt(0).cloneRange();
  const around = (node) => (node instanceof Element ? node : node.parentElement)?.closest(".formula");
  if (around(range.startContainer)) range.setStartBefore(around(range.startContainer));
  if (around(range.endContainer)) range.setEndAfter(around(range.endContainer));
  const copy = element("div", { className: "prose copied" }, range.cloneContents());
  const formulas = copy.querySelectorAll(".formula");
  if (!formulas.length) return;
  for (const formula of formulas) formula.replaceChildren(formula.dataset.source);
  // Only a node that is laid out has its line breaks in `innerText`.
  document.body.append(copy);
  event.clipboardData.setData("text/plain", copy.innerText);
  copy.remove();
  event.preventDefault();
});
