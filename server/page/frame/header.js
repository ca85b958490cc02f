// The model picker, the server's state and the window's title.

import { byId, element, patch, setText } from "../dom.js";
import { chooseModel, chosenModel } from "../state/server.js";
import { state, subscribe } from "../state/state.js";
import { bytes } from "./units.js";

export function mountHeader() {
  const picker = byId("model");
  picker.onchange = () => chooseModel(picker.value);
  subscribe(() => {
    patch(picker, state.server.models.map(option));
    const chosen = chosenModel()?.id ?? "";
    if (picker.value !== chosen) picker.value = chosen;
    picker.hidden = !chosen;
    const [text, className] = condition();
    setText(byId("state"), text);
    byId("state").className = className;
    const { title } = state.conversation;
    const windowTitle = title ? `${title} · ds4` : "ds4";
    if (document.title !== windowTitle) document.title = windowTitle;
  });
}

function option(model) {
  const loadState = model.id === state.server.loading ? "loading" : model.state;
  const note = { loaded: "loaded", loading: "loading…", unloaded: bytes(model.weight_bytes) }[loadState];
  const isAlone = state.server.models.length === 1;
  return element("option", { value: model.id }, isAlone ? model.id : `${model.id} (${note})`);
}

function condition() {
  const { health, loading } = state.server;
  const model = chosenModel();
  if (health === undefined) return ["", ""];
  if (!health) return ["Offline", "bad"];
  if (health.status !== "ok") return ["Unhealthy", "bad"];
  if (!health.memory) return ["Needs a key", "bad"];
  if (!model) return ["No chat model", "bad"];
  if (model.id === loading || model.state === "loading") return ["Loading…", "waiting"];
  return model.state === "loaded" ? ["Ready", "ready"] : ["Not loaded", "waiting"];
}
