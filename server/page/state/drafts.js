// What is typed and attached but not yet sent. Each tab has its own, which outlast a reload.
//
// A draft is {text, files, isQueued?}. Its key names its box: a conversation's composer, the
// composer of a new chat, or the editor of a message. An editor is open while it has a draft.

import * as database from "../storage/database.js";
import { carryDraft } from "../storage/released.js";
import { Stored } from "../storage/stored.js";
import { isImage, readAttachment } from "./files.js";
import { reporting } from "./saving.js";
import { chosenModel } from "./server.js";
import { changed, notify, state } from "./state.js";

export const NEW_CHAT = "new";
const PREFIX = "ds4.draft.";
const EMPTY = Object.freeze({ text: "", files: [] });

export const composerKey = (conversation) => (conversation.isEmpty ? NEW_CHAT : conversation.id);
export const editorKey = (conversation, message) => `${conversation.id}.${message.id}`;
export const draftAt = (key) => state.drafts.get(key) ?? EMPTY;
export const isBlank = ({ text, files }) => !text.trim() && !files.length;

export async function loadDrafts() {
  for (const record of Stored.all("sessionStorage", PREFIX)) {
    const { key, text, fileIds } = record.read();
    if (!key) continue;
    const files = fileIds.length ? await database.readFiles(fileIds).catch(() => []) : [];
    state.drafts.set(key, { text, files });
  }
}

export function adoptReleasedDraft(key) {
  carryDraft((text) => setDraft(key, { text }));
}

/** Changes some of a draft's fields, and takes it out of the queue. Returns whether it is stored. */
export function setDraft(key, fields) {
  const draft = { ...draftAt(key), isQueued: false, ...fields };
  state.drafts.set(key, draft);
  changed();
  const isStored = recordOf(key).write({ key, text: draft.text, fileIds: draft.files.map(({ id }) => id) });
  if (!isStored) notify("error", { text: "The browser has no room for this draft, so a reload would lose it." });
  return isStored;
}

export function dropDraft(key) {
  state.drafts.delete(key);
  recordOf(key).remove();
  changed();
}

/** Puts a draft after whatever another box holds. */
export function moveDraft(from, to) {
  if (from === to) return;
  const both = [draftAt(to), draftAt(from)].filter((draft) => !isBlank(draft));
  dropDraft(from);
  if (!both.length) return;
  setDraft(to, { text: both.map(({ text }) => text).join("\n\n"), files: both.flatMap(({ files }) => files) });
}

/** Takes what was sent out of a draft. What was typed or attached in the meantime stays. */
export function removeSent(key, sent) {
  const { text, files } = draftAt(key);
  const rest = {
    text: text.startsWith(sent.text) ? text.slice(sent.text.length) : text,
    files: files.filter((file) => !sent.files.includes(file)),
  };
  if (isBlank(rest)) dropDraft(key);
  else setDraft(key, rest);
}

/** Adds the files that can be read, and names the others in a notice. Resolves to whether all were. */
export async function attach(key, files) {
  const problems = [];
  notify("error");
  for (const file of files) {
    try {
      const model = chosenModel();
      if (isImage(file) && model?.sees === false) throw new Error(`${model.id} cannot see images`);
      const attachment = await readAttachment(file);
      await reporting(database.saveFile(attachment), `A reload would lose ${file.name}.`);
      setDraft(key, { files: [...draftAt(key).files, attachment] });
    } catch (error) {
      problems.push(`${file.name} was not attached: ${error.message}.`);
    }
  }
  if (problems.length) notify("error", { text: problems.join("\n") });
  return !problems.length;
}

export function detach(key, file) {
  setDraft(key, { files: draftAt(key).files.filter((each) => each !== file) });
}

const recordOf = (key) => new Stored("sessionStorage", PREFIX + key);
