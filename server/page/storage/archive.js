// The file that Export writes and Import reads. docs/page.md describes it.

import { newId } from "../ids.js";

const FORMAT = "ds4-conversations";
const VERSION = 1;
const LATEST_DATE_MS = 8.64e15;

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const TEXT = ["text", isText];
const ID = ["a text of letters, digits and dashes", (id) => isText(id) && /^[\w-]{1,100}$/.test(id)];
const LIST = ["a list of objects", (value) => Array.isArray(value) && value.every(isObject)];
const optional = ([name, test]) => [name, (value) => value === undefined || test(value)];
const oneOf = (...values) => [values.join(" or "), (value) => values.includes(value)];

const CONVERSATION = { id: ID, title: TEXT, messages: LIST };
const MESSAGE = {
  id: ID,
  parent: ["an id or null", (value) => value === null || isText(value)],
  role: oneOf("user", "assistant"),
  content: TEXT,
  createdAt: ["a time in milliseconds", (ms) => Number.isFinite(ms) && ms >= 0 && ms < LATEST_DATE_MS],
  files: optional(LIST),
  reasoning: optional(TEXT),
  model: optional(TEXT),
  ending: optional(TEXT),
  firstTokenMs: optional(["a number", Number.isFinite]),
  timings: optional(["an object of numbers", (all) => isObject(all) && Object.values(all).every(Number.isFinite)]),
};
const FILE = { name: TEXT, kind: oneOf("image", "text"), data: TEXT };

/** A Blob, since a large archive can pass the longest string that a browser makes. */
export function writeArchive(conversations) {
  const parts = conversations.map(({ id, title, messages }, index) => {
    const sorted = parentsFirst(messages).map((message) => ({
      ...pick(message, MESSAGE),
      files: message.files.map((file) => pick(file, FILE)),
    }));
    return `${index ? "," : ""}\n${JSON.stringify({ id, title, messages: sorted }, null, 1)}`;
  });
  const head = `{"format": "${FORMAT}", "version": ${VERSION}, "conversations": [`;
  return new Blob([head, ...parts, "\n]}\n"], { type: "application/json" });
}

/** The archive's conversations. Throws an Error that names the first thing wrong with it. */
export function readArchive(text) {
  let archive;
  try {
    archive = JSON.parse(text);
  } catch (error) {
    throw new Error(`it is not valid JSON (${error.message})`);
  }
  if (archive?.format !== FORMAT) throw new Error("it is not an export of ds4's conversations");
  if (archive.version > VERSION) {
    throw new Error(`it has format version ${archive.version}, which needs a newer ds4`);
  }
  const { conversations } = checked(archive, { version: oneOf(VERSION), conversations: LIST }, "");
  return conversations.map((each, index) => readConversation(each, `conversations[${index}].`));
}

function readConversation(given, place) {
  const conversation = checked(given, CONVERSATION, place);
  if (!conversation.messages.length) throw new Error(`${place}messages is empty`);
  const earlier = new Set();
  const messages = conversation.messages.map((each, index) => {
    const here = `${place}messages[${index}].`;
    const { files = [], ...message } = checked(each, MESSAGE, here);
    if (earlier.has(message.id)) throw new Error(`${here}id is used twice`);
    if (message.parent !== null && !earlier.has(message.parent)) {
      throw new Error(`${here}parent names no earlier message`);
    }
    earlier.add(message.id);
    return { ...message, revision: 1, files: files.map((file, n) => readFile(file, `${here}files[${n}].`)) };
  });
  return { ...conversation, messages };
}

function readFile(given, place) {
  const file = checked(given, FILE, place);
  if (file.kind === "image" && !file.data.startsWith("data:image/")) {
    throw new Error(`${place}data must be an image's data: URL`);
  }
  return { ...file, id: newId() };
}

function checked(object, shape, place) {
  for (const [field, [expected, test]] of Object.entries(shape)) {
    if (!test(object[field])) throw new Error(`${place}${field} must be ${expected}`);
  }
  return pick(object, shape);
}

function pick(object, shape) {
  return Object.fromEntries(Object.keys(shape).map((field) => [field, object[field]]));
}

/** Oldest first, except that a message never precedes its parent. */
function parentsFirst(messages) {
  const byId = new Map(messages.map((message) => [message.id, message]));
  const ordered = new Map();
  for (const message of messages.toSorted((a, b) => a.createdAt - b.createdAt)) {
    const line = [];
    for (let each = message; each && !ordered.has(each.id); each = byId.get(each.parent)) line.unshift(each);
    for (const each of line) ordered.set(each.id, byId.has(each.parent) ? each : { ...each, parent: null });
  }
  return [...ordered.values()];
}
