// markdown-it, set up for what models write.

import MarkdownIt from "../vendor/markdown-it.js";
import { formulas } from "./delimiters.js";
import { literals } from "./literals.js";

export const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
// Otherwise setup.py and README.md would be links.
parser.linkify.set({ fuzzyLink: false });
parser.use(literals).use(formulas);

// A cell has no other way to break a line, so this one tag is read, and only there.
parser.core.ruler.push("cell_breaks", ({ tokens, Token }) => {
  const text = (content) => Object.assign(new Token("text", "", 0), { content });
  tokens.forEach((cell, index) => {
    if (!/^t[dh]_open$/.test(tokens[index - 1]?.type)) return;
    cell.children = cell.children.flatMap((token) => {
      if (token.type !== "text") return [token];
      const lines = token.content.split(/<br ?\/?>/i);
      return lines.flatMap((line) => [new Token("hardbreak", "br", 0), text(line)]).slice(1);
    });
  });
});

parser.core.ruler.push("tasks", ({ tokens, Token }) => {
  tokens.forEach((line, index) => {
    if (line.type !== "inline" || tokens[index - 2]?.type !== "list_item_open") return;
    const [first] = line.children;
    const box = first?.type === "text" && /^\[([ xX])\](?= |$)/.exec(first.content);
    if (!box) return;
    first.content = first.content.slice(box[0].length);
    line.children.unshift(Object.assign(new Token("task", "input", 0), { meta: { done: box[1] !== " " } }));
  });
});
