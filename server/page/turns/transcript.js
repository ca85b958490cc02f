// Keeps the messages on screen in step with the conversation, and follows a growing reply.

import { byId } from "../dom.js";
import { focusComposer } from "../frame/typing.js";
import { currentRun, shownMessages } from "../state/replying.js";
import { state, subscribe } from "../state/state.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

const NEAR_END_PIXELS = 24;

const scroller = byId("scroller");
const views = new Map();
let drawn = {};
let isFollowing = true;
let lastTop = 0;

export function mountTranscript() {
  scroller.onscroll = noteScroll;
  // A click may unfold or swap something, and what was clicked should then stay in view.
  scroller.addEventListener("click", () => currentRun() || (isFollowing = false), { capture: true });
  const observer = new ResizeObserver(follow);
  observer.observe(scroller);
  observer.observe(byId("turns"));
  subscribe(draw);
}

export function editLastQuestion() {
  views.get(shownMessages().findLast(({ role }) => role === "user"))?.edit();
}

function draw() {
  noteScroll();
  const messages = shownMessages();
  const wanted = new Set(messages);
  for (const [message, view] of views) {
    if (wanted.has(message)) continue;
    if (view.node.contains(document.activeElement)) focusComposer();
    view.node.remove();
    views.delete(message);
  }
  let previous = null;
  for (const message of messages) {
    const view = views.get(message) ?? add(message, previous);
    view.draw(message === messages.at(-1));
    previous = view;
  }
  const [{ conversation }, reply] = [state, currentRun()?.reply];
  if (conversation !== drawn.conversation || (reply && reply !== drawn.reply)) isFollowing = true;
  drawn = { conversation, reply };
  follow();
}

function add(message, previous) {
  const view = new (message.role === "user" ? QuestionView : ReplyView)(message);
  view.node.dataset.id = message.id;
  views.set(message, view);
  if (previous) previous.node.after(view.node);
  else byId("turns").prepend(view.node);
  return view;
}

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const below = scrollHeight - scrollTop - clientHeight;
  // A page that shrinks also moves up, but stays at its end.
  if (scrollTop < lastTop) isFollowing = below <= 1;
  else if (scrollTop > lastTop && below < NEAR_END_PIXELS) isFollowing = true;
  lastTop = scrollTop;
}

function follow() {
  if (!isFollowing) return;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}
