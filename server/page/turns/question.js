// A user's message, shown as typed, or its editor.

import { copyButton } from "../copy.js";
import { button, element } from "../dom.js";
import { AttachmentList } from "../frame/attachments.js";
import { focusComposer } from "../frame/typing.js";
import { editorKey } from "../state/drafts.js";
import { currentRun, requestReply, startEditing } from "../state/replying.js";
import { state } from "../state/state.js";
import { Editor } from "./editor.js";
import { Versions } from "./versions.js";

export class QuestionView {
  node = element("article", { className: "question" });
  #message;
  #versions;
  #retry;
  #asTyped;
  #editor = null;
  #wantsFocus = false;

  constructor(message) {
    this.#message = message;
    this.#versions = new Versions(message);
    this.#retry = button("Get a reply", () => requestReply(message.id));
    const files = new AttachmentList();
    files.draw(message.files);
    const actions = [this.#retry, copyButton(() => message.content), button("Edit", () => this.edit())];
    this.#asTyped = [
      files.node,
      element("div", { className: "bubble", dir: "auto", hidden: !message.content }, message.content),
      element("footer", {}, ...actions, this.#versions.node),
    ];
    this.node.setAttribute("aria-label", "You");
    this.node.append(...this.#asTyped);
  }

  edit() {
    if (this.#editor) return this.#editor.focus();
    this.#wantsFocus = true;
    startEditing(this.#message);
  }

  draw(isLast) {
    const isEditing = state.drafts.has(editorKey(state.conversation, this.#message));
    if (isEditing !== Boolean(this.#editor)) {
      this.#editor = isEditing ? new Editor(this.#message) : null;
      this.node.replaceChildren(...(isEditing ? [this.#editor.node] : this.#asTyped));
      if (!isEditing) focusComposer();
    }
    this.#editor?.draw();
    if (this.#wantsFocus) this.#editor?.focus();
    this.#wantsFocus = false;
    this.#retry.hidden = !isLast || Boolean(currentRun());
    this.#versions.draw();
  }
}
