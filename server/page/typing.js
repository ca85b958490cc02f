// What the composer and the editor share: a text area that grows, and submits on Enter.

const COMPOSING_KEY_CODE = 229;

/** Whether an input method owns this key. Safari tells only by the key code. */
export function isComposing(event) {
  return event.isComposing || event.keyCode === COMPOSING_KEY_CODE;
}

export function submitOnEnter(area) {
  area.addEventListener("input", () => fitHeight(area));
  area.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

export function fitHeight(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
}
