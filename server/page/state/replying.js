// Sends messages and receives replies. Each conversation may have one run at a time.
//
// A run is {conversation, request, ended}. Once the server has accepted it, it has a `reply`, and
// then the stream's `id` and prefill `progress`. Until then the conversation and the draft stay as
// they were. The reply joins the conversation with its first text, so a stopped wait leaves nothing.

import { endThinking, openChat } from "../api.js";
import { isLive, titleOf } from "./conversation.js";
import { composerKey, draftAt, dropDraft, editorKey, isBlank, moveDraft, removeSent, setDraft } from "./drafts.js";
import { showBranch } from "./navigation.js";
import { asQuestion, requestBody } from "./request.js";
import { save, touch } from "./saving.js";
import { refreshHealth, showFailure } from "./server.js";
import { changed, grew, notify, state } from "./state.js";
import { dropWarmth, postponeWarmth, warmSoon } from "./warming.js";

const SAVE_EVERY_MS = 1000;
// Other tabs take a reply for interrupted when it has not been saved for this long.
const LIVE_MS = 5000;

export const currentRun = () => state.runs.get(state.conversation.id);

/** The messages on screen, with the reply that is awaited. */
export function shownMessages() {
  const { conversation } = state;
  const reply = currentRun()?.reply;
  return reply ? [...conversation.path(reply.parent), reply] : conversation.path();
}

/** Sends the composer's draft. During a reply, queues it until that reply is finished. */
export function send(conversation = state.conversation) {
  const key = composerKey(conversation);
  const draft = draftAt(key);
  const run = state.runs.get(conversation.id);
  if (isBlank(draft)) return;
  if (run) {
    // Before the server accepts a message, its text is still in the box, as for a second click.
    if (run.reply) setDraft(key, { isQueued: true });
  } else if (isLive(conversation.get(conversation.leaf))) {
    notify("error", { text: "Another tab is still receiving this reply. Send your message when it has ended." });
  } else {
    ask(conversation, conversation.leaf, draft, () => {
      removeSent(key, draft);
      moveDraft(key, conversation.id);
    });
  }
}

/** Opens a message's editor. One that is open keeps its text. */
export function startEditing(message) {
  const key = editorKey(state.conversation, message);
  if (!state.drafts.has(key)) setDraft(key, { text: message.content, files: message.files });
}

/** Sends the editor's draft as a new version of the message. */
export function resend(message) {
  const { conversation } = state;
  const key = editorKey(conversation, message);
  if (!isBlank(draftAt(key))) ask(conversation, message.parent, draftAt(key), () => dropDraft(key));
}

/** Asks for a reply, or another one, to the message with this id. */
export function requestReply(id) {
  ask(state.conversation, id);
}

export function stop() {
  currentRun()?.request.abort();
}

export function answerNow() {
  const run = currentRun();
  if (run?.id) endThinking(run.id).catch(showFailure);
}

/** Warms the prompt that the composer would send now. */
export function warmComposer() {
  warmSoon(state.conversation.leaf, draftAt(composerKey(state.conversation)));
}

function ask(conversation, parent, draft, onAccepted) {
  if (state.runs.has(conversation.id)) return;
  const run = { conversation, request: new AbortController() };
  state.runs.set(conversation.id, run);
  state.announcement = "";
  postponeWarmth();
  notify("error");
  run.ended = exchange(run, parent, draft, onAccepted)
    .catch((error) => run.request.signal.aborted || showFailure(error))
    .then(() => finish(run));
}

async function exchange(run, parent, draft, onAccepted) {
  const { conversation } = run;
  const question = draft && conversation.compose(parent, asQuestion(draft));
  const body = requestBody([...conversation.path(parent), ...(question ? [question] : [])]);
  const sentAt = performance.now();
  const chunks = await openChat(body, run.request.signal);
  if (question) {
    conversation.title ||= titleOf(question);
    add(conversation, question);
    onAccepted();
  }
  // This ending is what a reload in mid-reply finds.
  const fields = { role: "assistant", content: "", reasoning: "", ending: "interrupted" };
  const reply = (run.reply = conversation.compose(question?.id ?? parent, fields));
  dropWarmth();
  const saver = setInterval(() => conversation.get(reply.id) && (keepLive(run), save()), SAVE_EVERY_MS);
  try {
    for await (const chunk of chunks) receive(run, chunk, performance.now() - sentAt);
  } finally {
    clearInterval(saver);
  }
}

function receive(run, { id, model, choices, timings, prompt_progress: progress }, elapsedMs) {
  const { conversation, reply } = run;
  const { delta, finish_reason: ending } = choices[0];
  run.id = id;
  reply.model = model;
  reply.content += delta.content ?? "";
  reply.reasoning += delta.reasoning_content ?? "";
  reply.timings = { ...reply.timings, ...timings };
  if (progress) {
    run.progress = progress;
    Object.assign(reply.timings, { cache_n: progress.cache, prompt_n: progress.total - progress.cache });
  }
  if (ending) Object.assign(reply, { ending });
  if (reply.content || reply.reasoning || ending) {
    reply.firstTokenMs ??= elapsedMs;
    keepLive(run);
    if (!conversation.get(reply.id)) add(conversation, reply);
  }
  grew();
}

function keepLive({ conversation, reply }) {
  reply.liveUntil = Date.now() + LIVE_MS;
  touch(conversation, reply);
}

function add(conversation, message) {
  conversation.absorb([message]);
  touch(conversation, message);
  showBranch(conversation, message.id);
  save();
}

function finish({ conversation, reply, request }) {
  state.runs.delete(conversation.id);
  const isFinished = reply !== undefined && reply.ending !== "interrupted";
  if (conversation.get(reply?.id)) {
    if (!isFinished && request.signal.aborted) reply.ending = "stopped";
    reply.liveUntil = 0;
    touch(conversation, reply);
    save();
    state.announcement = isFinished ? `Reply: ${reply.content}` : `The reply was ${reply.ending}.`;
  }
  changed();
  refreshHealth();
  const key = composerKey(conversation);
  if (draftAt(key).isQueued) {
    setDraft(key, { isQueued: false });
    if (isFinished) return send(conversation);
  }
  // Whoever stops a long prefill does not want it to go on in the background.
  if (conversation === state.conversation && conversation.get(reply?.id)) warmComposer();
}
