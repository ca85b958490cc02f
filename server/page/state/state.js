// All that the page knows. Only the modules in this folder change it, and then they call
// `changed`. The views in frame/ and turns/ draw it, and keep no facts of their own.

import { Conversation } from "./conversation.js";

// Painting rests for this many times what it took, so a huge reply cannot freeze the page.
const REST_FACTOR = 4;

export const state = {
  /** The conversation on screen. */
  conversation: new Conversation(),
  /** The stored conversations, each {id, title, updatedAt}. */
  list: [],
  /** The search's words, and an excerpt for the id of each conversation that has them. */
  search: { query: "", excerpts: null },
  /** This tab's requests under way, by their conversation's id. See replying.js. */
  runs: new Map(),
  /** What is typed but not sent, by the key of its box. See drafts.js. */
  drafts: new Map(),
  settings: {},
  /** Why a setting's text was refused, by the setting's name. */
  refusals: {},
  /** `health` is undefined until the server is first asked, and null while it does not answer. */
  server: { health: undefined, models: [], loading: null, defaults: {} },
  /** How far the server has read the next prompt ahead. See warming.js. */
  warmth: null,
  /** At most one of each kind: error, storage, info and deletion. Each is {text, undo?, isOutage?}. */
  notices: {},
  /** The latest thing for a screen reader to say. */
  announcement: "",
};

const views = [];
let isDue = false;
let isFrameDue = false;
let restUntil = 0;

export function subscribe(draw) {
  views.push(draw);
}

/** Draws the state before the browser handles another event. */
export function changed() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    for (const draw of views) draw();
  });
}

/** Draws the state at most once a frame, however many tokens arrive. */
export function grew() {
  if (isFrameDue) return;
  isFrameDue = true;
  requestAnimationFrame(function paint() {
    const start = performance.now();
    if (start < restUntil) return requestAnimationFrame(paint);
    isFrameDue = false;
    for (const draw of views) draw();
    restUntil = performance.now() + REST_FACTOR * (performance.now() - start);
  });
}

/** Shows a notice in place of the last of its kind. Without one, only removes that. */
export function notify(kind, notice) {
  state.notices[kind] = notice;
  changed();
}
