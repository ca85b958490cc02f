// The user's choices. Each is stored by itself, twice: for this tab, which keeps what it chose
// whatever other tabs do, and for the browser, where the latest choice is what a new tab gets.

import { releasedSettings } from "../storage/released.js";
import { Stored } from "../storage/stored.js";
import { changed, notify, state } from "./state.js";

/** The numeric settings by their request field, with the server's ranges. Blank means default. */
export const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: 100 },
  top_p: { label: "Top p", min: 0, max: 1 },
  top_k: { label: "Top k", min: 0, max: 1e9, isWhole: true },
  min_p: { label: "Min p", min: 0, max: 1 },
  repeat_penalty: { label: "Repetition penalty", min: 0.000001, max: 100 },
  presence_penalty: { label: "Presence penalty", min: -2, max: 2 },
  frequency_penalty: { label: "Frequency penalty", min: -2, max: 2 },
  seed: { label: "Seed", min: 0, max: 1e15, isWhole: true },
  max_tokens: { label: "Reply limit, tokens", min: 1, max: 1e9, isWhole: true },
  thinking_budget: { label: "Thinking budget, tokens", min: 1, max: 1e9, isWhole: true },
};

const DEFAULTS = {
  model: "",
  system: "",
  thinking: true,
  theme: "system",
  panel: true,
  sidebar: true,
  ...Object.fromEntries(Object.keys(NUMBERS).map((name) => [name, ""])),
};

export function loadSettings() {
  const released = releasedSettings();
  for (const [name, fallback] of Object.entries(DEFAULTS)) {
    const [ofTab, ofBrowser] = recordsOf(name).map((record) => record.read().value);
    const choices = [ofTab, ofBrowser, released[name], fallback];
    state.settings[name] = fallback;
    take(name, choices.find((value) => typeof value === typeof fallback));
  }
}

/** A number is given as typed. One out of range is refused, and the last good value stays. */
export function setSetting(name, value) {
  changed();
  if (!take(name, value)) return;
  if (recordsOf(name).map((record) => record.write({ value })).every(Boolean)) return;
  notify("storage", { text: "The browser's storage is full or turned off, so this setting is not saved." });
}

/** The numeric fields of a request. */
export function numericFields() {
  const given = Object.keys(NUMBERS).filter((name) => state.settings[name] !== "");
  const fields = Object.fromEntries(given.map((name) => [name, numberOf(state.settings[name])]));
  if (!state.settings.thinking) delete fields.thinking_budget;
  return fields;
}

function take(name, value) {
  const text = name in NUMBERS ? value.trim() : value;
  const rule = name in NUMBERS && text !== "" && brokenRule(NUMBERS[name], numberOf(text));
  if (rule) {
    const kept = state.settings[name] || "the default";
    state.refusals[name] = { typed: value, reason: `Must be ${rule}. Still using ${kept}.` };
  } else {
    delete state.refusals[name];
    state.settings[name] = text;
  }
  return !rule;
}

function brokenRule({ min, max, isWhole }, number) {
  if (number >= min && number <= max && (!isWhole || Number.isInteger(number))) return null;
  const [from, to] = [min, max].map((end) => end.toLocaleString("en", { maximumFractionDigits: 6 }));
  return `${isWhole ? "a whole number" : "a number"} from ${from} to ${to}`;
}

/** Many keyboards have a decimal comma. In "1,000" it may mean either thing, so that is refused. */
function numberOf(text) {
  return /^[1-9]\d*,\d{3}$/.test(text) ? NaN : Number(text.replace(",", "."));
}

function recordsOf(name) {
  return ["sessionStorage", "localStorage"].map((area) => new Stored(area, `ds4.setting.${name}`));
}
