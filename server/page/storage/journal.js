// What a closing tab had not yet saved. IndexedDB may drop a write that starts so late, but local
// storage is synchronous. Any tab then moves it to the database.

import { newId } from "../ids.js";
import * as database from "./database.js";
import { Stored } from "./stored.js";

const PREFIX = "ds4.unsaved.";

export function leaveBehind({ id, title }, unsaved) {
  // Files were saved when they were attached, and would not fit here.
  const messages = unsaved.map((message) => ({
    ...message,
    files: message.files.map((file) => ({ id: file.id })),
  }));
  new Stored("localStorage", PREFIX + newId()).write({ id, title, messages });
}

/** Saves what closed tabs left behind. Two tabs may do so at once. */
export async function recover() {
  for (const record of Stored.all("localStorage", PREFIX)) {
    const conversation = record.read();
    if (!conversation.messages) continue;
    await database.save(conversation);
    record.remove();
  }
}

export function onLeftBehind(listener) {
  addEventListener("storage", ({ key, newValue }) => newValue && key.startsWith(PREFIX) && listener());
}
