// The reader's choices, which outlast a reload.

import { byId } from "./dom.js";
import { Stored } from "./stored.js";

const DEFAULTS = { thinking: true, system: "", temperature: "", theme: "system", panel: true };

export class Settings {
  #stored = new Stored("localStorage", "ds4.settings", DEFAULTS);
  #values = this.#stored.read();

  constructor() {
    this.#bind("thinking", "checked");
    for (const name of ["system", "temperature", "theme"]) this.#bind(name, "value");
    this.#bindPanel();
    this.#applyTheme();
  }

  forRequest() {
    const { system, temperature, thinking } = this.#values;
    return {
      system,
      temperature: temperature === "" ? undefined : Number(temperature),
      enable_thinking: thinking,
    };
  }

  #bind(name, property) {
    const control = byId(name);
    control[property] = this.#values[name];
    control.oninput = () => this.#set(name, control[property]);
  }

  #bindPanel() {
    // In a narrow window the panel covers the chat, so there it starts closed.
    const wide = matchMedia("(min-width: 56rem)");
    const show = (open) => {
      byId("panel").hidden = !open;
      byId("panel-switch").ariaExpanded = String(open);
    };
    const fit = () => show(wide.matches && this.#values.panel);
    byId("panel-switch").onclick = () => {
      const open = byId("panel").hidden;
      show(open);
      if (wide.matches) this.#set("panel", open);
    };
    wide.onchange = fit;
    fit();
  }

  #set(name, value) {
    this.#values[name] = value;
    this.#stored.write(this.#values);
    this.#applyTheme();
  }

  #applyTheme() {
    document.documentElement.dataset.theme = this.#values.theme;
  }
}
