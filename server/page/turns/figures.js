// The figures under a reply, as list items.

import { element } from "../dom.js";
import { count, duration } from "../frame/units.js";
import { chosenModel } from "../state/server.js";

const ENDINGS = new Map([
  ["length", "Cut at the token limit"],
  ["stopped", "Stopped"],
  ["interrupted", "Interrupted"],
]);

const item = (...children) => element("li", {}, ...children);

export function finalFigures(reply) {
  const { ending, model } = reply;
  const items = measurements(reply);
  if (ENDINGS.has(ending)) items.unshift(element("li", { className: "ending" }, ENDINGS.get(ending)));
  if (model && chosenModel() && model !== chosenModel().id) items.push(item(model));
  return items;
}

/** `run` is this tab's run for the reply, if it has one. */
export function liveFigures(reply, run) {
  if (!run) return [item("Arriving in another tab"), ...measurements(reply)];
  if (reply.firstTokenMs !== undefined) return measurements(reply);
  if (run.progress) return prefill(run.progress);
  return [item(chosenModel()?.state === "loaded" ? "Waiting for the server" : "Loading the model")];
}

function prefill({ total, cache, processed, time_ms: elapsedMs }) {
  const computed = processed - cache;
  const bar = element("progress", { max: total, value: processed });
  bar.setAttribute("aria-label", "Prefill");
  const items = [item(bar, `Reading ${count(processed)} of ${count(total)} tokens`)];
  if (cache) items.push(item(`${count(cache)} cached`));
  if (computed && elapsedMs) {
    items.push(item(`${count(Math.round((1000 * computed) / elapsedMs))} tok/s`));
    items.push(item(`${duration(((total - processed) * elapsedMs) / computed)} left`));
  }
  return items;
}

function measurements({ firstTokenMs, timings }) {
  const { predicted_n: generated, predicted_per_second: rate, cache_n: cached, prompt_n: computed } = timings ?? {};
  const texts = [
    firstTokenMs !== undefined && `first token ${duration(firstTokenMs)}`,
    rate && `${rate.toFixed(1)} tok/s`,
    generated && `${count(generated)} ${generated === 1 ? "token" : "tokens"}`,
    cached + computed && `${count(cached)} of ${count(cached + computed)} cached`,
  ];
  return texts.filter(Boolean).map((text) => item(text));
}
