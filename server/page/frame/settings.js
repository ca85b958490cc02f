// The settings' controls.

import { byId, element, setText } from "../dom.js";
import { composerKey, draftAt, isBlank } from "../state/drafts.js";
import { warmComposer } from "../state/replying.js";
import { chosenModel } from "../state/server.js";
import { NUMBERS, setSetting } from "../state/settings.js";
import { state, subscribe } from "../state/state.js";
import { dropWarmth } from "../state/warming.js";

export function mountSettings() {
  byId("numbers").append(...Object.entries(NUMBERS).map(numberField));
  for (const name of ["system", "theme", ...Object.keys(NUMBERS)]) bind(name, "value");
  bind("thinking", "checked");
  // These change the prompt, so what the server has read ahead no longer counts.
  for (const name of ["system", "thinking", "model"]) byId(name).addEventListener("input", warmAgain);
  subscribe(draw);
}

function numberField([name, { label, min, isWhole }]) {
  const input = element("input", { id: name, autocomplete: "off" });
  // A phone's number pads have no minus sign.
  if (min >= 0) input.inputMode = isWhole ? "numeric" : "decimal";
  input.setAttribute("aria-describedby", `${name}-refusal`);
  const refusal = element("small", { id: `${name}-refusal`, className: "refusal" });
  refusal.setAttribute("aria-live", "polite");
  return element("div", { className: "pair" }, element("label", { htmlFor: name }, label), input, refusal);
}

function bind(name, property) {
  const control = byId(name);
  control[property] = state.refusals[name]?.typed ?? state.settings[name];
  control.oninput = () => setSetting(name, control[property]);
}

function warmAgain() {
  if (isBlank(draftAt(composerKey(state.conversation)))) dropWarmth();
  else warmComposer();
}

function draw() {
  const { dataset } = document.documentElement;
  if (dataset.theme !== state.settings.theme) dataset.theme = state.settings.theme;
  byId("thinking-label").hidden = byId("thinking_budget").parentNode.hidden = !chosenModel()?.thinks;
  for (const name of Object.keys(NUMBERS)) {
    const [refusal, fallback] = [state.refusals[name], state.server.defaults[name]];
    const placeholder = fallback >= 0 ? String(fallback) : name === "seed" ? "Random" : "Default";
    if (byId(name).placeholder !== placeholder) byId(name).placeholder = placeholder;
    byId(name).setAttribute("aria-invalid", Boolean(refusal));
    setText(byId(`${name}-refusal`), refusal?.reason ?? "");
  }
}
