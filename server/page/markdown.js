// Markdown as DOM nodes, built from the parser's tokens. No HTML string is ever made.

import { copyButton } from "./copy.js";
import { element, patch } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
// Otherwise setup.py and README.md would be links.
parser.linkify.set({ fuzzyLink: false });

// New text can still join the last block to the one before it, as when "2" becomes "2. item".
const OPEN_BLOCKS = 2;

/** Shows a text that only grows. Each update parses just its last blocks. */
export class MarkdownView {
  node = element("div", { className: "prose", dir: "auto" });
  #settledCharacters = 0;
  #settledBlocks = 0;

  grow(text) {
    const tail = text.slice(this.#settledCharacters);
    const tokens = parser.parse(tail, {});
    patch(this.node, build(tokens), this.#settledBlocks);

    const blocks = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
    if (blocks.length <= OPEN_BLOCKS) return;
    const [firstOpenLine] = blocks.at(-OPEN_BLOCKS).map;
    const lineEnd = [...tail.matchAll(/\r\n?|\n/g)][firstOpenLine - 1];
    this.#settledCharacters += lineEnd.index + lineEnd[0].length;
    this.#settledBlocks += blocks.length - OPEN_BLOCKS;
  }

  /** Parses it all, because a link may be defined far from its use. */
  finish(text) {
    patch(this.node, build(parser.parse(text, {})));
  }
}

function build(tokens) {
  const root = new DocumentFragment();
  const open = [root];
  const add = (token) => {
    if (token.hidden) return;
    if (token.type === "inline") token.children.forEach(add);
    else if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else open.at(-1).append(leaf(token));
  };
  tokens.forEach(add);
  return [...root.childNodes];
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const node = element(token.tag);
  const start = token.attrGet("start");
  if (start !== null) node.start = start;
  const alignment = token.attrGet("style");
  if (alignment) node.className = alignment.replace("text-align:", "align-");
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image":
      // Loading it would tell its host whatever the model put in the address.
      return link(token.attrGet("src"), token.content ? `Image: ${token.content}` : "Image");
    default:
      return token.content;
  }
}

function link(href, ...children) {
  // The parser empties the address of a link that it refused.
  if (!parser.validateLink(href)) return element("span", {}, ...children);
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, ...children);
}

function codeBlock(text, language) {
  const code = element("code", {}, text);
  const copy = copyButton(() => code.textContent);
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", { dir: "ltr" }, caption, element("pre", {}, code));
}
