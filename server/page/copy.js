// The Copy button.

import { button, element } from "./dom.js";

export function copyButton(read) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(read())) ? "Copied" : "Not copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Plain HTTP from another machine has no clipboard API.
    const focused = document.activeElement;
    const source = element("textarea", { value: text, className: "offscreen" });
    document.body.append(source);
    source.select();
    const copied = document.execCommand("copy");
    source.remove();
    focused.focus();
    return copied;
  }
}
