// What can be done with the stored conversations: search, rename, delete, export and import.

import { readArchive, writeArchive } from "../storage/archive.js";
import * as database from "../storage/database.js";
import { readText } from "./files.js";
import { catchUp, inMemory, leave, open, showBranch } from "./navigation.js";
import { causeOf, forget, refreshList, reporting, save } from "./saving.js";
import { changed, notify, state } from "./state.js";

const MAX_IMPORT_MB = 500;
const EXCERPT_CHARACTERS = { before: 20, after: 80 };

/** Finds the conversations that have every word of `query`, in their title or in any branch. */
export async function search(query) {
  state.search.query = query;
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const messages = words.length ? await database.allMessages().catch(() => []) : [];
  if (state.search.query !== query) return;
  const missing = ({ title }) => words.filter((word) => !title.toLowerCase().includes(word));
  const lacking = new Map(state.list.map((entry) => [entry.id, new Set(missing(entry))]));
  const excerpts = new Map(state.list.map(({ id }) => [id, null]));
  for (const { conversation, id, content } of messages) {
    const lower = content.toLowerCase();
    for (const word of lacking.get(conversation) ?? []) {
      const at = lower.indexOf(word);
      if (at < 0) continue;
      lacking.get(conversation).delete(word);
      const start = Math.max(at - EXCERPT_CHARACTERS.before, 0);
      const text = (start ? "…" : "") + content.slice(start, at + EXCERPT_CHARACTERS.after);
      excerpts.set(conversation, { text, messageId: id });
    }
  }
  for (const [id, left] of lacking) if (left.size) excerpts.delete(id);
  state.search.excerpts = words.length ? excerpts : null;
  changed();
}

/** Opens a conversation, at the branch where the search found its words. */
export async function openFound(id) {
  await open(id);
  const messageId = state.search.excerpts?.get(id)?.messageId;
  const { conversation } = state;
  if (!conversation.get(messageId) || conversation.path().includes(conversation.get(messageId))) return;
  showBranch(conversation, messageId);
}

export async function rename(id, title) {
  const held = inMemory(id);
  if (held) held.title = title;
  await reporting(database.rename(id, title), "The name was not changed.");
  await refreshList();
}

/** Deletes at once. The notice holds the only copy, of this one and of those deleted just before. */
export async function remove(id) {
  const run = state.runs.get(id);
  run?.request.abort();
  await run?.ended;
  const held = inMemory(id);
  const wasShown = held === state.conversation;
  const stored = await reporting(database.remove(id), "The conversation was not deleted.");
  if (stored === undefined) return;
  forget(held);
  if (held === state.conversation) leave(id);
  held?.absorb(stored?.messages ?? []);
  const record = held?.record ?? stored;
  // A double click deletes twice.
  const earlier = (state.notices.deletion?.deleted ?? []).filter((each) => each.id !== id);
  if (record) offerUndo([...earlier, record], wasShown && id);
  // There may be room now for what did not fit.
  await save();
}

function offerUndo(deleted, reopenedId) {
  const undo = async () => {
    const restoring = Promise.all(deleted.map((conversation) => database.save(conversation)));
    if (!(await reporting(restoring, "Nothing was restored."))) return;
    notify("deletion");
    await refreshList();
    if (reopenedId) await open(reopenedId);
  };
  const what = deleted.length > 1 ? `${deleted.length} conversations` : `“${deleted[0].title}”`;
  notify("deletion", { text: `Deleted ${what}.`, undo, deleted });
}

/** Resolves to an archive of the conversations, with what the database has not taken. */
export async function exportArchive(ids) {
  const records = [];
  for (const id of ids) {
    const held = inMemory(id);
    const record = held?.record ?? (await database.read(id));
    if (record) records.push(record);
  }
  return writeArchive(records);
}

/** Adds all of the file's conversations or none, and changes none that is stored. */
export async function importArchive(file) {
  notify("error");
  try {
    const ids = await database.merge(readArchive(await readText(file, MAX_IMPORT_MB)));
    const text = `Imported ${ids.length} ${ids.length === 1 ? "conversation" : "conversations"}.`;
    notify("info", { text });
    await catchUp(state.conversation.id);
  } catch (error) {
    const cause = error instanceof DOMException ? `. ${causeOf(error)}` : `: ${error.message}.`;
    notify("error", { text: `${file.name} was not imported${cause}` });
  }
}
