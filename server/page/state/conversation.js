// A conversation is a tree of messages. An edit or a regenerated reply is a sibling of the message
// that it replaces, so nothing is ever taken out. One path from the root is on screen.
//
// A message is {id, parent, role, content, files, createdAt, revision}. A reply also has
// `reasoning`, `model`, `firstTokenMs`, the server's `timings` and an `ending`: the server's finish
// reason, "stopped" or "interrupted". While it arrives, `liveUntil` is a little in the future.

import { newId } from "../ids.js";

const TITLE_CHARACTERS = 60;

export class Conversation {
  title = "";
  /** The id of the last message on screen. */
  leaf = null;
  #messages = new Map();
  #children = new Map();

  constructor(id = newId()) {
    this.id = id;
  }

  get isEmpty() {
    return this.#messages.size === 0;
  }

  /** In the form that storage/ takes. */
  get record() {
    return { id: this.id, title: this.title, messages: [...this.#messages.values()] };
  }

  get(id) {
    return this.#messages.get(id);
  }

  /** A message that is not yet in the tree, and is later than its siblings whatever the clock says. */
  compose(parent, fields) {
    const latest = this.#children.get(parent)?.at(-1) ?? this.get(parent);
    const createdAt = Math.max(Date.now(), (latest?.createdAt ?? 0) + 1);
    return { id: newId(), parent, files: [], createdAt, revision: 0, ...fields };
  }

  /** Adds messages, and brings known ones up to a later revision. */
  absorb(messages) {
    const added = messages.filter(({ id }) => !this.get(id));
    for (const message of messages) {
      const known = this.get(message.id);
      if (!known) this.#messages.set(message.id, message);
      else if (known.revision < message.revision) Object.assign(known, message);
    }
    for (const message of added) {
      // A reply can outlast its deleted conversation, if its tab closes at that moment.
      const parent = this.get(message.parent) ? message.parent : null;
      const siblings = [...(this.#children.get(parent) ?? []), message];
      this.#children.set(parent, siblings.sort((a, b) => a.createdAt - b.createdAt));
    }
  }

  /** The message and its siblings, oldest first. */
  versions(message) {
    return this.#children.get(this.get(message.parent) ? message.parent : null) ?? [];
  }

  /** The messages from the root down to `id`. */
  path(id = this.leaf) {
    const path = [];
    for (let message = this.get(id); message; message = this.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** Shows the latest branch through `id`, or the latest of all if there is no such message. */
  select(id) {
    const top = this.get(id);
    const reached = top ? [top] : [...(this.#children.get(null) ?? [])];
    let latest = null;
    for (const message of reached) {
      const children = this.#children.get(message.id);
      if (children) reached.push(...children);
      else if (!latest || message.createdAt >= latest.createdAt) latest = message;
    }
    this.leaf = latest?.id ?? null;
  }
}

export function titleOf({ content, files }) {
  const words = content.trim().slice(0, 10 * TITLE_CHARACTERS).replace(/\s+/g, " ");
  const characters = [...(words || files[0]?.name || "Untitled")];
  const cut = characters.length > TITLE_CHARACTERS;
  return characters.slice(0, TITLE_CHARACTERS).join("") + (cut ? "…" : "");
}

/** Whether some tab is still receiving this reply. */
export function isLive(message) {
  return message?.liveUntil > Date.now();
}
