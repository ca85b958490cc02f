// Shows a model's Markdown. text/parser.js reads it, and this file turns the tokens into nodes.

import { element } from "./dom.js";
import { CodeBlock } from "./text/code.js";
import { Formula } from "./text/formula.js";
import { parser } from "./text/parser.js";

// New text can still join the last block to the one before it, as when "2" becomes "2. item".
const OPEN_BLOCKS = 2;
// One long block, such as a table, is parsed again only once it has grown by this share.
const LEAST_GROWTH = 1 / 1000;

/** Shows a text that only grows. Each update parses just its last blocks. */
export class MarkdownView {
  node = element("div", { className: "prose", dir: "auto" });
  #shown = [];
  #shownCharacters = 0;
  #settledCharacters = 0;
  #settledBlocks = 0;

  grow(text) {
    // What a last "$" means depends on what follows it.
    const tail = text.slice(this.#settledCharacters).replace(/\$\$?$/, "");
    if (Math.abs(text.length - this.#shownCharacters) < tail.length * LEAST_GROWTH) return;
    this.#shownCharacters = text.length;
    const tokens = parser.parse(tail, {});
    update(this.node, this.#shown, outline(tokens, tokens.findLast(hasContent)), this.#settledBlocks);

    const blocks = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
    if (blocks.length <= OPEN_BLOCKS) return;
    const [firstOpenLine] = blocks.at(-OPEN_BLOCKS).map;
    const lineEnd = [...tail.matchAll(/\r\n?|\n/g)][firstOpenLine - 1];
    this.#settledCharacters += lineEnd.index + lineEnd[0].length;
    this.#settledBlocks += blocks.length - OPEN_BLOCKS;
  }

  /** Parses it all, because a link may be defined far from its use. */
  finish(text) {
    update(this.node, this.#shown, outline(parser.parse(text, {})));
  }
}

const hasContent = (token) => token.nesting === 0;

// A part describes one node: an element as { tag, properties, children }, or else { View, content }.
const part = (tag, properties = {}, ...children) => ({ tag, properties, children });
const words = (content) => ({ View: Words, content });

class Words {
  node = new Text();

  show(text) {
    // Appending keeps the reader's selection.
    if (!text.startsWith(this.node.data)) this.node.data = text;
    else if (text.length > this.node.length) this.node.appendData(text.slice(this.node.length));
  }
}

/** Makes `parent`'s children from `start` on match the parts `wanted`. `shown` holds the parts
 * that they match now, and is updated. Nodes that can stay do, with their colours and formulas. */
function update(parent, shown, wanted, start = 0) {
  for (const old of shown.splice(start + wanted.length)) old.node.remove();
  wanted.forEach((next, offset) => {
    const old = shown[start + offset];
    const stays = old && old.View === next.View && old.tag === next.tag;
    if (next.View) {
      next.view = stays ? old.view : new next.View();
      next.view.show(next.content);
      next.node = next.view.node;
    } else {
      next.node = stays ? old.node : element(next.tag);
      for (const [name, value] of Object.entries(next.properties)) {
        if (!stays || old.properties[name] !== value) next.node[name] = value;
      }
      next.shown = stays ? old.shown : [];
      update(next.node, next.shown, next.children);
    }
    if (!old) parent.append(next.node);
    else if (!stays) old.node.replaceWith(next.node);
    shown[start + offset] = next;
  });
}

/** The parts for `tokens`. More text may still be added to the token `growing`. */
function outline(tokens, growing) {
  const open = [part("div")];
  const add = (token) => {
    if (token.type === "inline") token.children.forEach(add);
    else if (token.nesting < 0) open.pop();
    else {
      const made = token.nesting > 0 ? container(token) : leaf(token, token === growing);
      open.at(-1).children.push(made);
      if (token.nesting > 0) open.push(made);
    }
  };
  tokens.forEach(add);
  return open[0].children;
}

function container(token) {
  switch (token.tag) {
    case "a":
      return link(token.attrGet("href"));
    case "ol":
      return part("ol", { start: token.attrGet("start") ?? 1 });
    case "li":
      // Numbers that skip or start again stay as they were written.
      return part("li", token.info ? { value: Number(token.info) } : {});
    case "p":
      return part("p", { className: token.hidden ? "tight" : "" });
    case "th":
    case "td":
      return part(token.tag, { className: token.attrGet("style")?.replace("text-align:", "align-") ?? "" });
    default:
      return part(token.tag);
  }
}

function leaf(token, growing) {
  switch (token.type) {
    case "fence":
    case "code_block": {
      const [language] = token.info.trim().split(/\s/);
      return { View: CodeBlock, content: { text: token.content.replace(/\n$/, ""), language, growing } };
    }
    case "formula":
      return { View: Formula, content: token.meta };
    case "task":
      return part("input", { type: "checkbox", disabled: true, checked: token.meta.done });
    case "code_inline":
      return part("code", {}, words(token.content));
    case "softbreak":
    case "hardbreak":
    case "hr":
      return part(token.tag);
    case "image":
      // Loading it would tell its host whatever the model put in the address.
      return link(token.attrGet("src"), words(token.content ? `Image: ${token.content}` : "Image"));
    default:
      return words(token.content);
  }
}

function link(href, ...children) {
  // The parser empties the address of a link that it refused.
  if (!parser.validateLink(href)) return part("span", {}, ...children);
  return part("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}
