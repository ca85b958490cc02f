// Keeps the turns on screen in step with the conversation, and follows a growing reply.

import { byId } from "./dom.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

const NEAR_END_PIXELS = 24;
// Painting rests for this many times what it took, so a huge block cannot freeze the page.
const REST_FACTOR = 4;

export class Transcript {
  #list = byId("turns");
  #scroller = byId("scroller");
  #views = new Map();
  #actions;
  #live;
  #following = true;
  #lastTop = 0;
  #paintDue = false;
  #restUntil = 0;

  constructor(actions) {
    this.#actions = actions;
    this.#scroller.onscroll = () => this.#noteScroll();
    new ResizeObserver(() => this.#follow()).observe(this.#scroller);
  }

  show({ turns, live, busy }) {
    this.#noteScroll();
    const wanted = new Set(turns);
    for (const [turn, view] of this.#views) {
      if (wanted.has(turn)) continue;
      view.node.remove();
      this.#views.delete(turn);
    }
    let previous = null;
    for (const turn of turns) {
      const view = this.#views.get(turn) ?? this.#add(turn, previous);
      if (turn.role === "assistant" && turn !== live) view.finish();
      previous = view;
    }
    const starting = live && this.#live !== this.#views.get(live);
    if (starting) this.#following = true;
    this.#live = this.#views.get(live);
    this.#list.classList.toggle("busy", busy);
    this.#follow();
  }

  /** Paints the live reply at most once a frame, however many tokens arrive. */
  grow() {
    if (this.#paintDue) return;
    this.#paintDue = true;
    const paint = () => {
      const start = performance.now();
      if (start < this.#restUntil) return requestAnimationFrame(paint);
      this.#paintDue = false;
      this.#noteScroll();
      this.#live?.grow();
      this.#follow();
      this.#restUntil = performance.now() + REST_FACTOR * (performance.now() - start);
    };
    requestAnimationFrame(paint);
  }

  edit(turn) {
    this.#views.get(turn)?.edit();
  }

  #add(turn, previous) {
    const view = new (turn.role === "user" ? QuestionView : ReplyView)(turn, this.#actions);
    this.#views.set(turn, view);
    if (previous) previous.node.after(view.node);
    else this.#list.prepend(view.node);
    return view;
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const below = scrollHeight - scrollTop - clientHeight;
    // A page that shrinks also moves up, but stays at its end.
    if (scrollTop < this.#lastTop) this.#following = below <= 1;
    else if (scrollTop > this.#lastTop && below < NEAR_END_PIXELS) this.#following = true;
    this.#lastTop = scrollTop;
  }

  #follow() {
    if (!this.#following) return;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
  }
}
