// The box in which a message is edited. Sending it starts a branch, and the old one stays.

import { button, element, setText } from "../dom.js";
import { AttachmentList, onPastedFiles } from "../frame/attachments.js";
import { isComposing, showText, submitOnEnter } from "../frame/typing.js";
import { attach, detach, draftAt, dropDraft, editorKey, setDraft } from "../state/drafts.js";
import { currentRun, resend } from "../state/replying.js";
import { state } from "../state/state.js";
import { dropWarmth, warmSoon } from "../state/warming.js";

export class Editor {
  node = element("form", { className: "box" });
  #area = element("textarea", { rows: 1, dir: "auto" });
  #hint = element("span", { className: "grows" });
  #resend = element("button", { className: "primary" }, "Resend");
  #key;
  #files;

  constructor(message) {
    const key = (this.#key = editorKey(state.conversation, message));
    const area = this.#area;
    const warm = () => warmSoon(message.parent, draftAt(key));
    const cancel = () => {
      dropDraft(key);
      dropWarmth();
    };
    this.#files = new AttachmentList((file) => {
      detach(key, file);
      warm();
    });
    area.setAttribute("aria-label", "Edited message");
    area.addEventListener("input", () => {
      setDraft(key, { text: area.value });
      warm();
    });
    submitOnEnter(area);
    onPastedFiles(area, (files) => attach(key, files).then(warm));
    this.node.onsubmit = (event) => {
      event.preventDefault();
      resend(message);
    };
    this.node.onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation(); // Elsewhere this key stops the reply.
      cancel();
    };
    const row = element("div", { className: "row" }, this.#hint, button("Cancel", cancel), this.#resend);
    this.node.append(this.#files.node, area, row);
  }

  draw() {
    const { text, files } = draftAt(this.#key);
    showText(this.#area, text);
    this.#files.draw(files);
    this.#resend.disabled = Boolean(currentRun());
    setText(this.#hint, currentRun() ? "Wait for the reply, or stop it." : "The old version is kept.");
  }

  focus() {
    this.#area.focus();
  }
}
