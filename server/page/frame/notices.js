// The notices above the composer, and what a screen reader is told.

import { button, byId, element, setText } from "../dom.js";
import { notify, state, subscribe } from "../state/state.js";

const KINDS = ["storage", "error", "info", "deletion"];

export function mountNotices() {
  const slots = KINDS.map((kind) => byId("notices").appendChild(element("div", { className: kind })));
  const shown = {};
  subscribe(() => {
    setText(byId("announcer"), state.announcement);
    KINDS.forEach((kind, index) => {
      const notice = state.notices[kind];
      // An equal notice is not drawn again, or a screen reader would repeat it.
      if (notice?.text === shown[kind]) return;
      shown[kind] = notice?.text;
      slots[index].replaceChildren(...(notice ? contents(kind, notice) : []));
    });
  });
}

function contents(kind, { text, undo }) {
  const undoing = undo ? [button("Undo", () => state.notices[kind].undo())] : [];
  return [element("span", {}, text), ...undoing, button("Dismiss", () => notify(kind))];
}
