// The conversation, and the request that extends it.
//
// A turn is {role, content}. A reply also has `reasoning`, `firstTokenMs`, the server's `timings`
// and an `ending`: the server's finish reason, "stopped" or "interrupted".

import { openChat } from "./api.js";
import { Stored } from "./stored.js";

const SAVE_EVERY_MS = 2000;

export class Chat {
  /** The reply that is arriving, or null. */
  live = null;
  #stored = new Stored("localStorage", "ds4.conversation", { turns: [] });
  #request = null;
  #settings;
  #listener;

  /** `listener` has changed(), grew() and failed(message). */
  constructor(settings, listener) {
    this.#settings = settings;
    this.#listener = listener;
    this.turns = this.#stored.read().turns;
    this.#stored.onChangeInOtherTab(() => {
      if (this.busy) return;
      const stored = this.#stored.read().turns;
      const same = (turn, index) => JSON.stringify(turn) === JSON.stringify(this.turns[index]);
      // A turn that keeps its identity keeps its view, and an edit under way in it.
      this.turns = stored.map((turn, index) => (same(turn, index) ? this.turns[index] : turn));
      listener.changed();
    });
    addEventListener("pagehide", () => this.live && this.#save());
  }

  get busy() {
    return this.#request !== null;
  }

  send(content) {
    return this.#ask([...this.turns, { role: "user", content }]);
  }

  edit(turn, content) {
    return this.#ask([...this.#before(turn), { role: "user", content }]);
  }

  regenerate(reply) {
    return this.#ask(this.#before(reply), this.turns);
  }

  stop() {
    this.#request?.abort();
  }

  replace(turns) {
    this.turns = turns;
    this.#save();
    this.#listener.changed();
  }

  #before(turn) {
    return this.turns.slice(0, this.turns.indexOf(turn));
  }

  /** Resolves to whether the server accepted. Until it does, the conversation stays as it was.
   * `fallback` is the conversation to return to if the reply ends with nothing in it. */
  async #ask(history, fallback) {
    if (this.busy) return false;
    this.#request = new AbortController();
    this.#listener.changed();
    const { system, ...options } = this.#settings();
    const messages = history.map(asMessage);
    if (system.trim()) messages.unshift({ role: "system", content: system });
    try {
      const stream = await openChat({ messages, ...options }, this.#request.signal);
      // This ending is what a reload in mid-reply finds.
      this.live = { role: "assistant", content: "", reasoning: "", ending: "interrupted" };
      this.replace([...history, this.live]);
      this.#receive(this.live, stream, fallback);
      return true;
    } catch (error) {
      if (!this.#request.signal.aborted) this.#listener.failed(error.message);
      this.#request = null;
      this.#listener.changed();
      return false;
    }
  }

  async #receive(reply, { chunks, sentAt }, fallback) {
    const saver = setInterval(() => this.#save(), SAVE_EVERY_MS);
    try {
      for await (const { choices, timings } of chunks) {
        const { delta, finish_reason } = choices[0];
        reply.content += delta.content ?? "";
        reply.reasoning += delta.reasoning_content ?? "";
        if (reply.content || reply.reasoning) reply.firstTokenMs ??= performance.now() - sentAt;
        if (finish_reason) Object.assign(reply, { ending: finish_reason, timings });
        this.#listener.grew();
      }
    } catch (error) {
      if (this.#request.signal.aborted) reply.ending = "stopped";
      else this.#listener.failed(error.message);
    }
    clearInterval(saver);
    this.#request = this.live = null;
    const inVain = !reply.content && !reply.reasoning && this.turns.includes(reply);
    this.replace(inVain && fallback ? fallback : this.turns);
  }

  #save() {
    if (this.#stored.write({ turns: this.turns })) return;
    this.#listener.failed("The browser cannot store this conversation, so a reload would lose it.");
  }
}

function asMessage({ role, content, reasoning }) {
  return { role, content, reasoning_content: reasoning || undefined };
}
