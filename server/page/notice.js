// The one message above the composer.

import { button, byId, element } from "./dom.js";

export function clearNotice() {
  byId("notice").replaceChildren();
}

export function showError(message) {
  show("error", message, button("Dismiss", clearNotice));
}

export function offerUndo(message, undo) {
  const act = () => {
    clearNotice();
    undo();
  };
  show("", message, button("Undo", act));
}

function show(className, message, action) {
  const notice = byId("notice");
  notice.className = className;
  notice.replaceChildren(element("span", {}, message), action);
}
