// A model's turn: folded reasoning, the answer, and its figures.

import { copyButton } from "./copy.js";
import { button, element, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { count, duration } from "./units.js";

const ENDINGS = { length: "Cut at the token limit", stopped: "Stopped", interrupted: "Interrupted" };
const GLIMPSE_CHARACTERS = 70;

export class ReplyView {
  #turn;
  #actions;
  #reasoning = new MarkdownView();
  #answer = new MarkdownView();
  #label = element("span");
  #glimpse = element("span", { className: "glimpse", ariaHidden: "true" });
  #fold = element("details", { hidden: true }, element("summary", {}, this.#label, this.#glimpse));
  node = element("article", { className: "reply", ariaLabel: "Reply", ariaBusy: "true" });

  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.#fold.append(this.#reasoning.node);
    this.node.append(this.#fold, this.#answer.node);
  }

  grow() {
    const { reasoning, content } = this.#turn;
    this.#showFold(!content);
    this.#reasoning.grow(reasoning);
    this.#answer.grow(content);
  }

  finish() {
    if (this.node.ariaBusy === "false") return;
    this.node.ariaBusy = "false";
    const turn = this.#turn;
    this.#showFold(false);
    this.#reasoning.finish(turn.reasoning);
    this.#answer.finish(turn.content);
    const again = button("Regenerate", () => this.#actions.regenerate(turn), "quiet regenerate");
    this.node.append(element("footer", {}, figures(turn), copyButton(() => turn.content), again));
  }

  #showFold(thinking) {
    const { reasoning } = this.#turn;
    this.#fold.hidden = !reasoning;
    setText(this.#label, thinking ? "Thinking" : "Reasoning");
    setText(this.#glimpse, thinking ? reasoning.slice(-GLIMPSE_CHARACTERS) : "");
  }
}

function figures({ ending, firstTokenMs, timings }) {
  const list = element("ul", { className: "figures" });
  const add = (text, className = "") => list.append(element("li", { className }, text));
  if (ending in ENDINGS) add(ENDINGS[ending], "ending");
  if (firstTokenMs !== undefined) add(`first token ${duration(firstTokenMs)}`);
  if (timings) {
    const { predicted_n, predicted_per_second, cache_n, prompt_n } = timings;
    if (predicted_per_second) add(`${predicted_per_second.toFixed(1)} tok/s`);
    add(`${count(predicted_n)} ${predicted_n === 1 ? "token" : "tokens"}`);
    add(`${count(cache_n)} of ${count(cache_n + prompt_n)} cached`);
  }
  return list;
}
