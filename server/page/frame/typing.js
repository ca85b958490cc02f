// What the composer and the editor share: a text area that shows a draft, and submits on Enter.

import { byId } from "../dom.js";

const COMPOSING_KEY_CODE = 229;
const touchScreen = matchMedia("(pointer: coarse)");

/** Whether an input method owns this key. Safari tells only by the key code. */
export function isComposing(event) {
  return event.isComposing || event.keyCode === COMPOSING_KEY_CODE;
}

/** Not on a touch screen, whose keyboard has no other way to add a line. */
export function submitOnEnter(area) {
  area.addEventListener("input", () => fitHeight(area));
  area.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event) || touchScreen.matches) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

export function showText(area, text) {
  if (area.value === text) return;
  area.value = text;
  fitHeight(area);
}

export function fitHeight(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
}

/** Not on a touch screen, where the keyboard would cover the chat. */
export function focusComposer() {
  if (!touchScreen.matches) byId("message").focus();
}
