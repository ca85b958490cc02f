// What release 1 stored: one conversation, the settings and a draft, each in one record.

import * as database from "./database.js";
import { Stored } from "./stored.js";

/** They stay where they are, beneath the settings that have been changed since. */
export function releasedSettings() {
  return new Stored("localStorage", "ds4.settings").read();
}

/** Gives the draft's text to `keep`, and removes the record if that returns true. */
export function carryDraft(keep) {
  const record = new Stored("sessionStorage", "ds4.draft");
  const { text } = record.read();
  if (text && keep(text)) record.remove();
}

/** Moves the conversation to the database. Resolves to its id, or null if there is none. */
export async function carryConversation(titleOf) {
  const record = new Stored("localStorage", "ds4.conversation");
  const { turns } = record.read();
  if (!Array.isArray(turns) || !turns.length) return null;
  // Fixed ids make the move harmless when two tabs do it at once.
  const messages = turns.map((turn, index) => ({
    ...turn,
    id: String(index),
    parent: index ? String(index - 1) : null,
    files: [],
    createdAt: Date.now() - turns.length + index,
    revision: 1,
  }));
  const [id] = await database.merge([{ id: "release-1", title: titleOf(messages[0]), messages }]);
  record.remove();
  return id;
}
