// Brings changed messages to the database, and says so when the browser will not take them.

import * as database from "../storage/database.js";
import { leaveBehind } from "../storage/journal.js";
import { changed, notify, state } from "./state.js";

/** For each conversation, the messages whose latest revision the database has not confirmed. */
const unsaved = new Map();
let hasFailed = false;

export function unsavedConversations() {
  return [...unsaved.keys()];
}

/** Notes a change for the next `save`. */
export function touch(conversation, message) {
  message.revision += 1;
  unsaved.set(conversation, (unsaved.get(conversation) ?? new Set()).add(message));
}

export function forget(conversation) {
  unsaved.delete(conversation);
}

/** Writes every change so far. What fails is tried again by the next call. */
export async function save() {
  const writes = [...unsaved].map(async ([conversation, messages]) => {
    const copies = [...messages].map((message) => ({ ...message }));
    await database.save(conversation.record, copies);
    for (const { id, revision } of copies) {
      if (conversation.get(id).revision === revision) messages.delete(conversation.get(id));
    }
    if (unsaved.get(conversation)?.size === 0) unsaved.delete(conversation);
  });
  try {
    await Promise.all(writes);
    if (hasFailed) notify("storage");
    hasFailed = false;
  } catch (error) {
    hasFailed = true;
    const text = `${causeOf(error)} New messages are not saved: export them before you close this tab.`;
    notify("storage", { text });
  }
  await refreshList();
}

export async function refreshList() {
  const stored = await database.list().catch(() => []);
  const missing = unsavedConversations().filter(({ id }) => !stored.some((each) => each.id === id));
  const entries = missing.map(({ id, title, record }) => ({ id, title, updatedAt: latestTime(record.messages) }));
  state.list = [...entries, ...stored].sort((a, b) => b.updatedAt - a.updatedAt);
  changed();
}

const latestTime = (messages) => messages.reduce((latest, { createdAt }) => Math.max(latest, createdAt), 0);

/** Resolves to the result of `work`, or to undefined once the failure has been shown. */
export function reporting(work, consequence) {
  return work.catch((error) => notify("storage", { text: `${causeOf(error)} ${consequence}` }));
}

export function causeOf(error) {
  if (error?.name === "QuotaExceededError") return "The browser's storage is full. Delete a conversation to make room.";
  if (error?.name === "VersionError") return "A newer ds4 has stored this browser's conversations.";
  return `The browser's storage cannot be used (${error?.message}).`;
}

export function saveOnLeaving() {
  addEventListener("pagehide", () => {
    for (const { conversation, reply } of state.runs.values()) {
      if (!conversation.get(reply?.id)) continue;
      reply.liveUntil = 0;
      touch(conversation, reply);
    }
    for (const [conversation, messages] of unsaved) leaveBehind(conversation, [...messages]);
  });
  addEventListener("beforeunload", (event) => {
    if (hasFailed) event.preventDefault();
  });
}
