// The server's figures in the side panel.

import { byId, element, patch } from "../dom.js";
import { chosenModel, introduce } from "../state/server.js";
import { state, subscribe } from "../state/state.js";
import { bytes, count } from "./units.js";

export function mountFigures() {
  byId("unlock").onclick = introduce;
  let drawn = {};
  subscribe(() => {
    const [{ health }, model] = [state.server, chosenModel()];
    if (health === drawn.health && model === drawn.model) return;
    drawn = { health, model };
    patch(byId("figures"), health?.memory ? [memory(health), cache(health), engine(health, model)] : []);
    byId("unlock").hidden = !health || Boolean(health.memory);
  });
}

function memory({ memory }) {
  const parts = [
    ["Weights", memory.weight_bytes, "weights"],
    ["Live caches", memory.live_bytes, "live"],
    ["Checkpoints", memory.checkpoint_bytes, "checkpoints"],
  ];
  const bar = element("div", { className: "bar" });
  for (const [, size, className] of parts.filter(([, size]) => size > 0)) {
    const part = bar.appendChild(element("span", { className }));
    part.style.width = `${(100 * size) / memory.budget_bytes}%`;
  }
  const rows = parts.map(([name, size, className]) => [name, bytes(size), `swatch ${className}`]);
  rows.push(["Budget", bytes(memory.budget_bytes)]);
  if (memory.gpu_bytes !== null) rows.push(["On the GPU", bytes(memory.gpu_bytes)]);
  return section("Memory", rows, bar);
}

function cache({ cache, tokens }) {
  return section("Cache", [
    ["Checkpoints held", count(cache.checkpoints)],
    ["On disk", bytes(cache.disk_bytes)],
    ["Rebuilds queued", count(cache.rebuilds_queued)],
    ["Rebuilt tokens used", `${count(tokens.rebuilt_used)} of ${count(tokens.rebuilt)}`],
  ]);
}

function engine({ requests }, model) {
  const rows = [["Requests", `${requests.running} running, ${requests.waiting} waiting`]];
  if (model?.context_length) rows.push(["Context", `${count(model.context_length)} tokens`]);
  return section("Engine", rows);
}

function section(title, rows, ...above) {
  const pairs = rows.flatMap(([name, value, className = ""]) => [
    element("dt", { className }, name),
    element("dd", {}, value),
  ]);
  return element("section", {}, element("h2", {}, title), ...above, element("dl", {}, ...pairs));
}
