// Steps through the versions of a message: its edits, or its regenerated replies.

import { button, element, setText } from "../dom.js";
import { showBranch } from "../state/navigation.js";
import { currentRun } from "../state/replying.js";
import { state } from "../state/state.js";

/** The step that was just taken, so that the version which it brings up can take the focus. */
let arriving = null;

export class Versions {
  #message;
  #place = element("span");
  #buttons = new Map([[-1, this.#button("‹", "Previous version", -1)], [1, this.#button("›", "Next version", 1)]]);
  node = element("div", { className: "versions" }, this.#buttons.get(-1), this.#place, this.#buttons.get(1));

  constructor(message) {
    this.#message = message;
  }

  draw() {
    const versions = state.conversation.versions(this.#message);
    this.node.hidden = versions.length < 2;
    if (this.node.hidden) return;
    setText(this.#place, `${versions.indexOf(this.#message) + 1} / ${versions.length}`);
    // Not `disabled`, which would drop the focus at the last version.
    for (const [step, node] of this.#buttons) node.setAttribute("aria-disabled", !this.#neighbour(step));
    if (arriving?.message !== this.#message) return;
    this.#buttons.get(arriving.step).focus();
    arriving = null;
  }

  #neighbour(step) {
    const versions = state.conversation.versions(this.#message);
    return currentRun() ? undefined : versions[versions.indexOf(this.#message) + step];
  }

  #button(sign, label, step) {
    const node = button(sign, () => {
      const message = this.#neighbour(step);
      if (!message) return;
      arriving = { message, step };
      showBranch(state.conversation, message.id);
    });
    node.setAttribute("aria-label", label);
    return node;
  }
}
