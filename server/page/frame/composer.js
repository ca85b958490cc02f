// The message box. Its text leaves it only once the server has accepted the message.

import { byId, setText } from "../dom.js";
import { attach, composerKey, detach, draftAt, setDraft } from "../state/drafts.js";
import { answerNow, currentRun, send, stop, warmComposer } from "../state/replying.js";
import { state, subscribe } from "../state/state.js";
import { isReady } from "../state/warming.js";
import { editLastQuestion } from "../turns/transcript.js";
import { AttachmentList, onPastedFiles } from "./attachments.js";
import { focusComposer, isComposing, showText, submitOnEnter } from "./typing.js";
import { count } from "./units.js";

// A shorter prompt is read so quickly that its progress would only flicker.
const NOTABLE_TOKENS = 64;

const key = () => composerKey(state.conversation);
/** While files are being read, a promise of whether they could all be attached. */
let attaching = null;

export function mountComposer() {
  const area = byId("message");
  const files = new AttachmentList((file) => {
    detach(key(), file);
    warmComposer();
    focusComposer();
  });
  area.before(files.node);
  submitOnEnter(area);
  area.addEventListener("input", () => {
    setDraft(key(), { text: area.value });
    warmComposer();
  });
  area.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" || area.value || isComposing(event)) return;
    event.preventDefault();
    editLastQuestion();
  });
  area.form.onsubmit = async (event) => {
    event.preventDefault();
    const { conversation } = state;
    focusComposer();
    if (!attaching || (await attaching)) send(conversation);
  };
  for (const [id, act] of [["stop", stop], ["answer-now", answerNow]]) {
    byId(id).onclick = () => {
      act();
      focusComposer();
    };
  }
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event) && !byId("key-dialog").open) stop();
  });
  acceptFiles(area);
  subscribe(() => {
    const [draft, run] = [draftAt(key()), currentRun()];
    showText(area, draft.text);
    files.draw(draft.files);
    byId("stop").hidden = !run;
    byId("answer-now").hidden = !(run?.reply?.reasoning && !run.reply.content);
    setText(byId("queued"), draft.isQueued ? "This will be sent when the reply ends." : "");
    setText(byId("readiness"), run ? "" : readiness());
    byId("readiness").className = isReady() ? "ready" : "";
  });
  byId("composing").disabled = false;
  if (document.activeElement === document.body) focusComposer();
}

function acceptFiles(area) {
  const take = async (files) => {
    const all = Promise.all([attaching ?? true, attach(key(), files)]);
    const mine = (attaching = all.then((results) => results.every(Boolean)));
    await mine;
    if (attaching === mine) attaching = null;
    warmComposer();
  };
  const picker = byId("attach-files");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    take([...picker.files]);
    picker.value = "";
    focusComposer();
  };
  onPastedFiles(area, take);
  const drag = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // Otherwise the browser leaves the page to show the file.
    area.form.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") take([...event.dataTransfer.files]);
  };
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, drag);
}

function readiness() {
  const { done, total } = state.warmth ?? {};
  if (isReady()) return `Next turn ready: ${count(total)} tokens cached`;
  return total - done > NOTABLE_TOKENS ? `Reading ahead: ${count(done)} of ${count(total)} tokens` : "";
}
