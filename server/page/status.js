// Watches the server: whether it answers, which model it has, and its figures.

import { fetchHealth, fetchModel } from "./api.js";
import { byId, setText } from "./dom.js";
import { showFigures } from "./panel.js";

const POLL_MS = 1500;

export class Status {
  #model = null;
  #timer;

  start() {
    byId("unlock").onclick = () => this.#introduce();
    document.addEventListener("visibilitychange", () => this.refresh());
    this.#introduce();
  }

  async refresh() {
    if (document.hidden) return;
    const health = await fetchHealth();
    // A server that comes back may have another model.
    if (!health) this.#model = null;
    else if (health.model && health.model !== this.#model?.id) await this.#loadModel();
    const state = stateOf(health);
    setText(byId("state"), state);
    byId("state").className = state === "Ready" ? "ready" : "";
    showFigures(health, this.#model);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.refresh(), POLL_MS);
  }

  /** Unlike /health, the model's route asks for the key if one is needed. */
  async #introduce() {
    await this.#loadModel();
    await this.refresh();
  }

  async #loadModel() {
    // The state in the header tells why this failed.
    this.#model = await fetchModel().catch(() => null);
    if (!this.#model) return;
    setText(byId("model"), this.#model.id);
    byId("thinking-label").hidden = !this.#model.thinks;
  }
}

function stateOf(health) {
  if (!health) return "Offline";
  if (health.status !== "ok") return "Unhealthy";
  return health.memory ? "Ready" : "Needs a key";
}
