// The message box. Its text leaves it only once the server has accepted the message.

import { byId } from "./dom.js";
import { Stored } from "./stored.js";
import { fitHeight, isComposing, submitOnEnter } from "./typing.js";

export class Composer {
  #area = byId("message");
  #draft = new Stored("sessionStorage", "ds4.draft", { text: "" });

  constructor({ send, stop, editLast }) {
    const area = this.#area;
    this.#fill(this.#draft.read().text);
    submitOnEnter(area);
    area.addEventListener("input", () => this.#draft.write({ text: area.value }));
    area.addEventListener("keydown", (event) => {
      if (event.key !== "ArrowUp" || area.value || isComposing(event)) return;
      event.preventDefault();
      editLast();
    });
    area.form.onsubmit = async (event) => {
      event.preventDefault();
      const text = area.value;
      if (!text.trim() || !(await send(text))) return;
      // What was typed in the meantime stays.
      if (area.value.startsWith(text)) this.#fill(area.value.slice(text.length));
    };
    byId("stop").onclick = () => {
      stop();
      this.focus();
    };
  }

  showBusy(busy) {
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
  }

  focus() {
    this.#area.focus();
  }

  #fill(text) {
    this.#area.value = text;
    this.#draft.write({ text });
    fitHeight(this.#area);
  }
}
