// A user's turn, shown as typed, and its editor.

import { copyButton } from "./copy.js";
import { button, element } from "./dom.js";
import { fitHeight, isComposing, submitOnEnter } from "./typing.js";

export class QuestionView {
  node = element("article", { className: "question", ariaLabel: "You" });
  #turn;
  #actions;

  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.#show();
  }

  edit() {
    const value = this.#turn.content;
    const area = element("textarea", { value, rows: 1, dir: "auto", ariaLabel: "Edited message" });
    const cancel = () => {
      this.#show();
      this.#actions.leaveEditor();
    };
    const row = element(
      "div",
      { className: "row" },
      element("span", {}, "This replaces all that follows."),
      button("Cancel", cancel),
      element("button", { className: "primary when-idle" }, "Resend"),
    );
    const form = element("form", { className: "box" }, area, row);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (area.value.trim()) this.#actions.edit(this.#turn, area.value);
    };
    form.onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation(); // Elsewhere this key stops the reply.
      cancel();
    };
    this.node.replaceChildren(form);
    submitOnEnter(area);
    fitHeight(area);
    area.focus();
  }

  #show() {
    const { content } = this.#turn;
    const edit = button("Edit", () => this.edit(), "quiet when-idle");
    this.node.replaceChildren(
      element("div", { className: "bubble", dir: "auto" }, content),
      element("footer", {}, copyButton(() => content), edit),
    );
  }
}
