// A list of attached files, in a draft or in a message.

import { button, element } from "../dom.js";

export class AttachmentList {
  node = element("ul", { className: "files" });
  #files = null;
  #remove;

  /** With `remove`, each file has a button that calls it. Without, a text file can be unfolded. */
  constructor(remove) {
    this.#remove = remove;
    this.node.setAttribute("aria-label", "Attached files");
  }

  draw(files) {
    if (files === this.#files) return;
    this.#files = files;
    this.node.replaceChildren(...files.map((file) => element("li", {}, ...this.#contents(file))));
  }

  #contents(file) {
    const { kind, name, data } = file;
    const image = kind === "image" && element("img", { src: data, alt: name, title: name });
    if (this.#remove) {
      const remove = button("×", () => this.#remove(file));
      remove.setAttribute("aria-label", `Remove ${name}`);
      return [image || element("span", {}, name), remove];
    }
    return [image || element("details", {}, element("summary", {}, name), element("pre", {}, data))];
  }
}

/** Calls `take` with the files that are pasted into `area`. */
export function onPastedFiles(area, take) {
  area.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside that text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    take([...files]);
  });
}
