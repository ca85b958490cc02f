// The API key, and the dialog that asks for it. It is kept only until the tab closes.

import { byId } from "../dom.js";
import { Stored } from "../storage/stored.js";

const stored = new Stored("sessionStorage", "ds4.key", { key: "" });
let { key } = stored.read();

export function authorization() {
  return key ? { authorization: `Bearer ${key}` } : {};
}

/** Resolves to whether a key was entered. Callers that ask at once share the dialog. */
export function askForKey() {
  const dialog = byId("key-dialog");
  if (!dialog.open) {
    byId("key-reason").textContent = key
      ? "The server refused that key."
      : "Enter the value of --api-key or DS4_API_KEY.";
    byId("key").value = dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    const closed = () => {
      const entered = dialog.returnValue === "use";
      if (entered) {
        key = byId("key").value.trim();
        stored.write({ key });
      }
      resolve(entered);
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}
