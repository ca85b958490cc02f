// The body of a chat request. A warm request and the real one both come from here, so that they
// have the same prompt.

import { chosenModel } from "./server.js";
import { numericFields } from "./settings.js";
import { state } from "./state.js";

/** The request for a reply to the last of `messages`. */
export function requestBody(messages) {
  const { system, thinking, model } = state.settings;
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return {
    model: chosenModel()?.id ?? model,
    messages: [...opening, ...messages.map(asSent)],
    ...numericFields(),
    enable_thinking: thinking,
    stream: true,
    return_progress: true,
    timings_per_token: true,
  };
}

export function asQuestion({ text, files }) {
  return { role: "user", content: text, files };
}

/** Files come before the typed text, so that more typing leaves them in the cache. */
function asSent({ role, content, reasoning, files }) {
  const listings = files.filter(({ kind }) => kind === "text").map(listing);
  const text = [...listings, content].filter(Boolean).join("\n\n");
  const images = files
    .filter(({ kind }) => kind === "image")
    .map(({ data }) => ({ type: "image_url", image_url: { url: data } }));
  const parts = [...images, ...(text ? [{ type: "text", text }] : [])];
  return { role, content: images.length ? parts : text, reasoning_content: reasoning || undefined };
}

/** The fence is longer than any run of backticks in the file. */
function listing({ name, data }) {
  const longest = (data.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${data.replace(/\n$/, "")}\n${fence}`;
}
