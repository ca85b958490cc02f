// A model's reply: folded reasoning, the answer, and its figures.

import { copyButton } from "../copy.js";
import { button, element, patch, setText } from "../dom.js";
import { focusComposer } from "../frame/typing.js";
import { MarkdownView } from "../markdown.js";
import { isLive } from "../state/conversation.js";
import { currentRun, requestReply } from "../state/replying.js";
import { chosenModel } from "../state/server.js";
import { finalFigures, liveFigures } from "./figures.js";
import { Versions } from "./versions.js";

const GLIMPSE_CHARACTERS = 70;

export class ReplyView {
  #message;
  #versions;
  #actions;
  #drawn = null;
  #reasoning = new MarkdownView();
  #answer = new MarkdownView();
  #label = element("span");
  #glimpse = element("span", { className: "glimpse" });
  #fold = element("details", {}, element("summary", {}, this.#label, this.#glimpse), this.#reasoning.node);
  #figures = element("ul");
  node = element("article", { className: "reply" }, this.#fold, this.#answer.node);

  constructor(message) {
    this.#message = message;
    this.#versions = new Versions(message);
    const regenerate = () => {
      requestReply(message.parent);
      focusComposer();
    };
    this.#actions = { copy: copyButton(() => message.content), again: button("Regenerate", regenerate) };
    const actions = element("div", { className: "actions" }, ...Object.values(this.#actions));
    actions.append(this.#versions.node);
    this.node.append(element("footer", {}, this.#figures, actions));
    this.node.setAttribute("aria-label", "Reply");
    this.#glimpse.setAttribute("aria-hidden", "true");
  }

  draw() {
    const message = this.#message;
    const run = currentRun()?.reply === message ? currentRun() : undefined;
    const live = Boolean(run) || isLive(message);
    this.#actions.copy.hidden = live;
    this.#actions.again.hidden = live || Boolean(currentRun()) || message.parent === null;
    this.#versions.draw();

    const { reasoning = "", content, revision } = message;
    const inputs = [live, revision, run?.progress?.processed, chosenModel()?.id, chosenModel()?.state].join();
    if (inputs === this.#drawn) return;
    this.#drawn = inputs;
    const isThinking = live && !content;
    this.node.setAttribute("aria-busy", live);
    this.#fold.hidden = !reasoning;
    setText(this.#label, isThinking ? "Thinking" : "Reasoning");
    setText(this.#glimpse, isThinking ? reasoning.slice(-GLIMPSE_CHARACTERS) : "");
    this.#reasoning[live ? "grow" : "finish"](reasoning);
    this.#answer[live ? "grow" : "finish"](content);
    this.#figures.className = live ? "live-figures" : "figures";
    patch(this.#figures, live ? liveFigures(message, run) : finalFigures(message));
  }
}
