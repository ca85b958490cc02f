// Joins the parts of the page.

import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId } from "./dom.js";
import { clearNotice, offerUndo, showError } from "./notice.js";
import { Settings } from "./settings.js";
import { Status } from "./status.js";
import { Transcript } from "./transcript.js";
import { isComposing } from "./typing.js";

const settings = new Settings();
const status = new Status();
const chat = new Chat(() => settings.forRequest(), {
  changed() {
    show();
    status.refresh();
  },
  grew: () => transcript.grow(),
  failed: showError,
});
const transcript = new Transcript({
  edit: (turn, text) => attempt(() => chat.edit(turn, text)),
  regenerate: (reply) => attempt(() => chat.regenerate(reply)),
  leaveEditor: () => composer.focus(),
});
const composer = new Composer({
  send: (text) => attempt(() => chat.send(text)),
  stop: () => chat.stop(),
  editLast: () => chat.busy || transcript.edit(chat.turns.findLast(({ role }) => role === "user")),
});

async function attempt(ask) {
  clearNotice();
  const accepted = await ask();
  if (accepted) composer.focus();
  return accepted;
}

function show() {
  transcript.show(chat);
  composer.showBusy(chat.busy);
}

byId("new-chat").onclick = () => {
  const { turns } = chat;
  chat.stop();
  composer.focus();
  if (!turns.length) return;
  chat.replace([]);
  offerUndo("The conversation was cleared.", () => chat.replace(turns));
};

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event)) chat.stop();
});

show();
status.start();
