// Which conversation and which branch this tab shows. The address holds the conversation's id.

import * as database from "../storage/database.js";
import { onLeftBehind, recover } from "../storage/journal.js";
import { carryConversation } from "../storage/released.js";
import { Stored } from "../storage/stored.js";
import { Conversation, titleOf } from "./conversation.js";
import { adoptReleasedDraft, moveDraft, NEW_CHAT } from "./drafts.js";
import { refreshList, reporting, unsavedConversations } from "./saving.js";
import { changed, notify, state } from "./state.js";
import { dropWarmth } from "./warming.js";

const UNREAD = "Earlier conversations cannot be shown.";
let latestOpening = 0;

export async function startNavigation() {
  await reporting(recover(), "The end of the last conversation is not shown yet.");
  const carried = await reporting(carryConversation(titleOf), UNREAD);
  if (carried) history.replaceState(null, "", `#${carried}`);
  adoptReleasedDraft(location.hash.slice(1) || NEW_CHAT);
  addEventListener("popstate", () => load(location.hash.slice(1)));
  database.onChangeInOtherTab(catchUp);
  // A tab that the browser froze in the background has missed what the others said.
  document.addEventListener("visibilitychange", () => document.hidden || catchUp(state.conversation.id));
  onLeftBehind(() => recover().then(() => catchUp(state.conversation.id), () => {}));
  await Promise.all([load(location.hash.slice(1)), refreshList()]);
  database.dropAbandonedFiles().catch(() => {});
}

/** Shows a conversation, or with an empty id a new one. */
export function open(id) {
  if (id !== location.hash.slice(1)) history.pushState(null, "", addressOf(id));
  notify("error");
  notify("info");
  return load(id);
}

/** Shows the latest branch through a message, and returns to it after a reload. */
export function showBranch(conversation, messageId) {
  conversation.select(messageId);
  branchOf(conversation.id).write({ leaf: conversation.leaf });
  if (conversation === state.conversation) {
    if (location.hash.slice(1) !== conversation.id) history.replaceState(null, "", `#${conversation.id}`);
    dropWarmth();
  }
  changed();
}

/** The conversation, if this tab holds it in memory. That may be ahead of the database. */
export function inMemory(id) {
  const held = [state.conversation, state.runs.get(id)?.conversation, ...unsavedConversations()];
  return held.find((conversation) => conversation?.id === id && !conversation.isEmpty);
}

/** Takes in what the database has gained or lost of a conversation. */
export async function catchUp(id) {
  refreshList();
  const conversation = inMemory(id);
  if (!conversation) return;
  const isNews = (message) => !(conversation.get(message.id)?.revision >= message.revision);
  const stored = await database.read(id, isNews).catch(() => undefined);
  if (stored) {
    conversation.title = stored.title;
    conversation.absorb(stored.messages);
    if (stored.messages.length) showBranch(conversation, conversation.leaf);
    changed();
  } else if (stored === null && conversation === state.conversation && isAtRest(conversation)) {
    notify("info", { text: "This conversation was deleted in another tab." });
    leave(id);
  }
}

/** Turns from a conversation that is gone to a new one, and takes its draft along. */
export function leave(id) {
  moveDraft(id, NEW_CHAT);
  history.replaceState(null, "", addressOf(""));
  show(new Conversation());
}

async function load(id) {
  const opening = ++latestOpening;
  if (!id) return state.conversation.isEmpty ? undefined : show(new Conversation());
  const held = inMemory(id);
  const stored = held ? undefined : await reporting(database.read(id), UNREAD);
  if (opening !== latestOpening) return;
  if (held) return show(held);
  if (stored === null) notify("info", { text: "This browser has no conversation at that address." });
  if (!stored) return leave(id);
  const conversation = new Conversation(id);
  conversation.title = stored.title;
  conversation.absorb(stored.messages);
  show(conversation);
  showBranch(conversation, branchOf(id).read().leaf);
}

function show(conversation) {
  state.conversation = conversation;
  dropWarmth();
  changed();
}

/** One that is not at rest is stored again, whole, by its next save. */
function isAtRest(conversation) {
  return !state.runs.has(conversation.id) && !unsavedConversations().includes(conversation);
}

const branchOf = (id) => new Stored("sessionStorage", `ds4.branch.${id}`);
const addressOf = (id) => (id ? `#${id}` : location.pathname + location.search);
