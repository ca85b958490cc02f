// A small versioned record in web storage, which may be full, forbidden or damaged.

const VERSION = 1;

export class Stored {
  #area;
  #name;
  #defaults;

  /** `area` is the storage's name, since merely touching a forbidden one throws. */
  constructor(area, name, defaults = {}) {
    this.#area = area;
    this.#name = name;
    this.#defaults = defaults;
  }

  /** The records whose names start with `prefix`. */
  static all(area, prefix) {
    try {
      const names = Object.keys(window[area]).filter((name) => name.startsWith(prefix));
      return names.map((name) => new Stored(area, name));
    } catch {
      return [];
    }
  }

  read() {
    try {
      const { version, ...fields } = JSON.parse(window[this.#area].getItem(this.#name));
      if (version === VERSION) return { ...this.#defaults, ...fields };
    } catch {
      // Nothing usable is stored.
    }
    return { ...this.#defaults };
  }

  /** Returns whether the browser took it. */
  write(fields) {
    try {
      window[this.#area].setItem(this.#name, JSON.stringify({ version: VERSION, ...fields }));
      return true;
    } catch {
      return false;
    }
  }

  remove() {
    try {
      window[this.#area].removeItem(this.#name);
    } catch {
      // A forbidden storage holds nothing.
    }
  }
}
