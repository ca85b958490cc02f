// A versioned record in the browser's storage, which may be full, forbidden or damaged.

const VERSION = 1;

export class Stored {
  #area;
  #name;
  #defaults;

  /** `area` is the storage's name, since merely touching a forbidden one throws. */
  constructor(area, name, defaults) {
    this.#area = area;
    this.#name = name;
    this.#defaults = defaults;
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

  onChangeInOtherTab(listener) {
    addEventListener("storage", (event) => event.key === this.#name && listener());
  }
}
