// Conversations in IndexedDB, which all tabs share.
//
// Each message is a record of its own, and only the tab that made it changes it. So tabs add to a
// conversation and never overwrite it. Files are stored apart, where versions of a message share
// them and a search need not read them. Here a conversation is {id, title, messages: [...]}.

import { newId } from "../ids.js";
import { openDB } from "../vendor/idb.js";

const VERSION = 1;
const STORES = ["conversations", "messages", "files"];
// A file that no message holds may still be in some tab's draft.
const DRAFT_FILE_LIFE_MS = 30 * 24 * 3600 * 1000;

const otherTabs = new BroadcastChannel("ds4.conversations");
let connection = null;

/** `listener` gets the id of each conversation that another tab has changed or deleted. */
export function onChangeInOtherTab(listener) {
  otherTabs.onmessage = ({ data }) => listener(data);
}

/** Every conversation's id, title and `updatedAt`, the latest first. */
export async function list() {
  const all = await transact("readonly", ({ conversations }) => conversations.getAll());
  return all.sort((a, b) => b.updatedAt - a.updatedAt);
}

/** Every message, with only the ids of its files. */
export function allMessages() {
  return transact("readonly", ({ messages }) => messages.getAll());
}

/** The conversation with those messages that `isWanted`, or null if it is not stored. */
export function read(id, isWanted = () => true) {
  return transact("readonly", (stores) => readFrom(stores, id, isWanted));
}

/** Writes the `changed` messages, or all of them if the conversation is not stored. */
export async function save(conversation, changed = conversation.messages) {
  await transact("readwrite", (stores) => writeTo(stores, conversation, changed));
  otherTabs.postMessage(conversation.id);
}

/** Adds conversations from elsewhere, all or none, and changes no stored message.
 * One that contradicts its stored namesake becomes a copy. Resolves to the ids they have here. */
export async function merge(incoming) {
  const ids = await transact("readwrite", async (stores) => {
    const ids = [];
    for (const conversation of incoming) {
      const stored = await stores.messages.index("conversation").getAll(conversation.id);
      const known = new Map(stored.map((message) => [message.id, message]));
      const clashes = conversation.messages.some((message) => differs(message, known.get(message.id)));
      const id = clashes ? newId() : conversation.id;
      const added = conversation.messages.filter((message) => clashes || !known.has(message.id));
      await writeTo(stores, { ...conversation, id }, added);
      ids.push(id);
    }
    return ids;
  });
  for (const id of ids) otherTabs.postMessage(id);
  return ids;
}

export async function rename(id, title) {
  await transact("readwrite", async ({ conversations }) => {
    const stored = await conversations.get(id);
    if (stored) await conversations.put({ ...stored, title });
  });
  otherTabs.postMessage(id);
}

/** Frees the conversation's space at once. Resolves to all that was removed, or null. */
export async function remove(id) {
  const removed = await transact("readwrite", async (stores) => {
    const conversation = await readFrom(stores, id, () => true);
    await stores.conversations.delete(id);
    for (const message of conversation?.messages ?? []) {
      await stores.messages.delete([id, message.id]);
      for (const file of message.files) await dropIfUnused(stores, file.id);
    }
    return conversation;
  });
  otherTabs.postMessage(id);
  return removed;
}

export function saveFile(file) {
  return transact("readwrite", ({ files }) => files.put({ ...file, savedAt: Date.now() }));
}

export function readFiles(ids) {
  return transact("readonly", (stores) => filesFrom(stores, ids));
}

export function dropAbandonedFiles() {
  return transact("readwrite", async (stores) => {
    const old = IDBKeyRange.upperBound(Date.now() - DRAFT_FILE_LIFE_MS);
    const ids = await stores.files.index("savedAt").getAllKeys(old);
    await Promise.all(ids.map((id) => dropIfUnused(stores, id)));
  });
}

async function readFrom(stores, id, isWanted) {
  const stored = await stores.conversations.get(id);
  if (!stored) return null;
  const records = (await stores.messages.index("conversation").getAll(id)).filter(isWanted);
  const withFiles = async ({ conversation, files, ...message }) => ({
    ...message,
    files: await filesFrom(stores, files),
  });
  return { id, title: stored.title, messages: await Promise.all(records.map(withFiles)) };
}

async function writeTo(stores, { id, title, messages }, changed) {
  const stored = await stores.conversations.get(id);
  let updatedAt = stored?.updatedAt ?? 0;
  for (const message of stored ? changed : messages) {
    const present = await stores.messages.get([id, message.id]);
    if (present && present.revision >= message.revision) continue;
    const files = message.files.map((file) => file.id);
    await stores.messages.put({ ...message, conversation: id, files });
    for (const file of message.files) {
      if (file.data === undefined || (await stores.files.getKey(file.id))) continue;
      await stores.files.put({ ...file, savedAt: Date.now() });
    }
    updatedAt = Math.max(updatedAt, message.createdAt);
  }
  await stores.conversations.put({ id, title: stored?.title ?? title, updatedAt });
}

async function filesFrom({ files }, ids) {
  return (await Promise.all(ids.map((id) => files.get(id)))).filter(Boolean);
}

async function dropIfUnused({ messages, files }, id) {
  if (!(await messages.index("files").count(id))) await files.delete(id);
}

function differs(message, stored) {
  const fields = ["parent", "role", "content", "reasoning"];
  return stored !== undefined && fields.some((field) => message[field] !== stored[field]);
}

/** Runs `work` on the stores, all or nothing. It must await nothing but their requests. */
async function transact(mode, work) {
  const transaction = (await connect()).transaction(STORES, mode);
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  const working = work(stores);
  // A failed request aborts the transaction by itself, but an error in `work` does not.
  const [outcome, commit] = await Promise.allSettled([
    working,
    transaction.done,
    working.catch(() => transaction.abort()),
  ]);
  if (outcome.status === "fulfilled" && commit.status === "fulfilled") return outcome.value;
  throw transaction.error ?? outcome.reason ?? commit.reason;
}

function connect() {
  const forget = () => (connection = null);
  connection ??= openDB("ds4", VERSION, {
    upgrade(database) {
      database.createObjectStore("conversations", { keyPath: "id" });
      const messages = database.createObjectStore("messages", { keyPath: ["conversation", "id"] });
      messages.createIndex("conversation", "conversation");
      messages.createIndex("files", "files", { multiEntry: true });
      database.createObjectStore("files", { keyPath: "id" }).createIndex("savedAt", "savedAt");
    },
    // A later release in another tab cannot upgrade the database while it is open here.
    blocking(current, wanted, event) {
      event.target.close();
      forget();
    },
    terminated: forget,
  }).catch((error) => {
    forget();
    throw error;
  });
  return connection;
}
