// Warm requests, which have the server compute the next prompt before it is sent.
//
// `state.warmth` is {done, total} in tokens. Once the server has answered, it also has `forwarded`,
// the server's count of all tokens computed. While that count stands, nothing else has run that
// could have pushed the prompt out of the cache.

import { openChat } from "../api.js";
import { asQuestion, requestBody } from "./request.js";
import { chosenModel, refreshHealth } from "./server.js";
import { changed, state } from "./state.js";

const PAUSE_MS = 300;

let timer;
let request = null;

/** After a pause, warms the prompt that sending `draft` below the message `parent` would have. */
export function warmSoon(parent, draft) {
  postponeWarmth();
  const { conversation } = state;
  timer = setTimeout(() => warm(conversation, parent, draft), PAUSE_MS);
}

/** Takes back the claim that the prompt is ready, but lets the server go on with what it has. */
export function postponeWarmth() {
  clearTimeout(timer);
  state.warmth = null;
  changed();
}

export function dropWarmth() {
  postponeWarmth();
  request?.abort();
}

/** Whether the prompt on screen is known to be in the server's cache. */
export function isReady() {
  const { warmth, server } = state;
  const isUndisturbed = warmth?.forwarded !== undefined && warmth.forwarded === server.health?.tokens?.forwarded;
  return isUndisturbed && chosenModel()?.state === "loaded";
}

async function warm(conversation, parent, draft) {
  request?.abort();
  const messages = conversation.path(parent);
  const hasDraft = draft.text || draft.files.length;
  // Only typing is reason enough to load a model.
  const isWanted = hasDraft || (messages.length && chosenModel()?.state === "loaded");
  if (!isWanted || !state.server.health?.memory || state.runs.has(conversation.id)) return;
  request = new AbortController();
  const warmth = (state.warmth = {});
  try {
    const body = { ...requestBody([...messages, asQuestion(draft)]), max_tokens: 0 };
    for await (const { prompt_progress: progress, timings } of await openChat(body, request.signal)) {
      if (progress) Object.assign(warmth, { done: progress.processed, total: progress.total });
      if (timings) warmth.done = warmth.total = timings.cache_n + timings.prompt_n;
      changed();
    }
    warmth.forwarded = (await refreshHealth())?.tokens?.forwarded;
  } catch {
    // Whatever is wrong is reported if the message is sent.
    if (state.warmth === warmth) state.warmth = null;
  }
  changed();
}
