// A block of code: shown at once, and coloured when highlight.js has read it.

import { copyButton } from "../copy.js";
import { element, patch } from "../dom.js";
import { nodesOf, typeset } from "./typesetter.js";

const MOST_COLOURED_CHARACTERS = 50_000;
// highlight.js cannot resume, so a growing block is read again only once it is this much longer.
// All the readings together then cost a fixed multiple of the last.
const GROWTH = 1 + 1 / 32;

export class CodeBlock {
  #label = element("span");
  #coloured = element("span");
  #plain = element("span");
  #wanted;
  // The text and language that were last sent for colouring, and the text that has its colours.
  #asked = { text: "", language: "" };
  #colouredText = "";
  #isWaiting = false;
  node = element(
    "figure",
    { dir: "ltr" },
    element("figcaption", {}, this.#label, copyButton(() => this.#wanted.text)),
    element("pre", {}, element("code", {}, this.#coloured, this.#plain)),
  );

  show(wanted) {
    const { text, language } = wanted;
    if (language !== this.#wanted?.language || !text.startsWith(this.#colouredText)) {
      this.#label.textContent = language;
      this.#coloured.replaceChildren();
      this.#colouredText = "";
      this.#asked = { text: "", language };
    }
    this.#wanted = wanted;
    const rest = text.slice(this.#colouredText.length);
    patch(this.#plain, rest ? [new Text(rest)] : []);
    if (language && !this.#isWaiting) this.#colour();
  }

  async #colour() {
    const { language, growing } = this.#wanted;
    let text = this.#wanted.text.slice(0, MOST_COLOURED_CHARACTERS);
    // The last line may turn out to be the closing fence.
    if (growing) text = text.replace(/\n[ `~]{0,20}$/, "");
    const asked = this.#asked;
    if (asked.failed || text === asked.text || (growing && text.length < asked.text.length * GROWTH)) return;
    asked.text = text;
    this.#isWaiting = true;
    const markup = await typeset({ kind: "code", text, language });
    this.#isWaiting = false;
    asked.failed = markup === null;
    if (markup !== null && asked === this.#asked) {
      patch(this.#coloured, nodesOf(markup));
      this.#colouredText = text;
    }
    this.show(this.#wanted);
  }
}
