// The list of conversations, with its search, export and import.

import { button, byId, element } from "../dom.js";
import { exportArchive, importArchive, openFound, remove, rename, search } from "../state/library.js";
import { open } from "../state/navigation.js";
import { reporting } from "../state/saving.js";
import { state, subscribe } from "../state/state.js";
import { uncover } from "./sides.js";
import { focusComposer, isComposing } from "./typing.js";

const DOWNLOAD_LIFE_MS = 60_000;

/** Each conversation's row, which stays in place so that it keeps the focus and a rename. */
const rows = new Map();
let drawn = [];

export function mountSidebar() {
  byId("new-chat").onclick = () => visit(open(""));
  byId("search").oninput = () => search(byId("search").value);
  byId("export-all").onclick = () => download(state.list.map(({ id }) => id), "ds4-conversations");
  const picker = byId("import-file");
  byId("import").onclick = () => picker.click();
  picker.onchange = async () => {
    const [file] = picker.files;
    picker.value = "";
    if (file) await importArchive(file);
    uncover();
  };
  subscribe(draw);
}

function draw() {
  const { list, conversation, runs, search: { excerpts, query } } = state;
  const inputs = [list, excerpts, conversation, [...runs.keys()].join()];
  if (inputs.every((input, index) => input === drawn[index])) return;
  if (query && list !== drawn[0]) search(query);
  drawn = inputs;
  const listed = new Map(list.filter(({ id }) => excerpts?.has(id) ?? true).map((entry) => [entry.id, entry]));
  for (const [id, row] of rows) {
    if (listed.has(id)) continue;
    row.node.remove();
    rows.delete(id);
  }
  let next = byId("conversations").firstChild;
  for (const [id, entry] of listed) {
    if (!rows.has(id)) rows.set(id, new Row(id));
    const row = rows.get(id);
    row.draw(entry, excerpts?.get(id)?.text);
    if (row.node === next) next = next.nextSibling;
    else byId("conversations").insertBefore(row.node, next);
  }
  byId("no-conversations").textContent = listed.size ? "" : excerpts ? "Nothing matches." : "No conversations yet.";
  byId("export-all").disabled = !list.length;
}

class Row {
  #id;
  #title = element("span", { dir: "auto" });
  #note = element("small", { dir: "auto" });
  #link = element("a", {}, this.#title, this.#note);
  #more = button("⋯", () => this.#showActions(this.#actions.hidden), "quiet more");
  #actions = element("div", { className: "actions" });
  node = element("li", {}, this.#link, this.#more, this.#actions);

  constructor(id) {
    this.#id = id;
    this.#link.href = `#${id}`;
    this.#link.onclick = (event) => {
      if (event.metaKey || event.ctrlKey || event.shiftKey) return; // These open another tab.
      event.preventDefault();
      visit(openFound(id));
    };
    this.#actions.append(
      button("Rename", () => this.#rename()),
      button("Export", () => download([id], this.#title.textContent)),
      button("Delete", () => visit(remove(id))),
    );
    this.#showActions(false);
  }

  draw({ title, updatedAt }, excerpt) {
    this.#title.textContent = this.#link.title = title;
    this.#note.textContent = excerpt ?? (state.runs.has(this.#id) ? "Replying…" : when(updatedAt));
    this.#more.setAttribute("aria-label", `Actions for ${title}`);
    this.#link.setAttribute("aria-current", this.#id === state.conversation.id ? "page" : "false");
  }

  #showActions(isOpen) {
    this.#actions.hidden = !isOpen;
    this.#more.setAttribute("aria-expanded", isOpen);
  }

  #rename() {
    const input = element("input", { value: this.#title.textContent, maxLength: 200, dir: "auto" });
    input.setAttribute("aria-label", "Conversation name");
    const close = (title) => {
      input.onblur = null;
      input.replaceWith(this.#link);
      if (title) rename(this.#id, title);
    };
    input.onblur = () => close(input.value.trim());
    input.onkeydown = (event) => {
      if (!["Enter", "Escape"].includes(event.key) || isComposing(event)) return;
      event.preventDefault();
      event.stopPropagation();
      close(event.key === "Enter" && input.value.trim());
      this.#link.focus();
    };
    this.#showActions(false);
    this.#link.replaceWith(input);
    input.focus();
    input.select();
  }
}

async function visit(opening) {
  await opening;
  uncover();
  focusComposer();
}

async function download(ids, name) {
  const archive = await reporting(exportArchive(ids), "Nothing was exported.");
  if (!archive) return;
  const href = URL.createObjectURL(archive);
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_LIFE_MS);
}

const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

function when(milliseconds) {
  const isToday = new Date(milliseconds).toDateString() === new Date().toDateString();
  return (isToday ? TIME : DAY).format(milliseconds);
}
