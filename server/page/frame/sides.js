// Opens and closes the list of conversations and the panel. In a wide window each stands beside the
// chat, and stays as it was left. In a narrow one it covers the chat until it is dismissed.

import { byId } from "../dom.js";
import { setSetting } from "../state/settings.js";
import { changed, state, subscribe } from "../state/state.js";

// styles/layout.css has the same widths.
const WIDE_ENOUGH = { sidebar: matchMedia("(min-width: 48rem)"), panel: matchMedia("(min-width: 68rem)") };

/** The id of the side that covers the chat, or null. */
let covering = null;

export function mountSides() {
  for (const [name, wide] of Object.entries(WIDE_ENOUGH)) {
    byId(`${name}-switch`).onclick = () => {
      if (wide.matches) setSetting(name, !state.settings[name]);
      else cover(covering === name ? null : name);
    };
    byId(`${name}-close`).onclick = uncover;
    wide.onchange = () => cover(null);
  }
  byId("backdrop").onclick = uncover;
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !covering) return;
    event.stopPropagation(); // Elsewhere this key stops the reply.
    uncover();
  });
  subscribe(draw);
}

export function uncover() {
  if (covering) byId(`${covering}-switch`).focus();
  cover(null);
}

function cover(name) {
  covering = name;
  draw();
  if (name) byId(`${name}-close`).focus();
  changed();
}

function draw() {
  for (const [name, wide] of Object.entries(WIDE_ENOUGH)) {
    const isOpen = wide.matches ? state.settings[name] : covering === name;
    byId(name).hidden = !isOpen;
    byId(`${name}-switch`).setAttribute("aria-expanded", isOpen);
  }
  byId("backdrop").hidden = !covering;
  byId("chat").inert = Boolean(covering);
}
