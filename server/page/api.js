// The server's routes. Every failure is an Error whose message can be shown.

import { askForKey, authorization } from "./key.js";

const HEALTH_TIMEOUT_MS = 10_000;

export async function fetchModel() {
  const { response } = await request("v1/models");
  return (await response.json()).data[0];
}

/** Null when the server does not answer. Without the key it may hold only `status`. */
export async function fetchHealth() {
  try {
    const signal = AbortSignal.timeout(HEALTH_TIMEOUT_MS);
    return await (await fetch("health", { headers: authorization(), signal })).json();
  } catch {
    return null;
  }
}

/** Resolves once the server has accepted the request. */
export async function openChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  const { response, sentAt } = await request("v1/chat/completions", { method: "POST", body, signal });
  return { chunks: readChunks(response), sentAt };
}

async function request(path, options = {}) {
  for (;;) {
    const headers = { "content-type": "application/json", ...authorization() };
    const sentAt = performance.now();
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Check that ds4-server is running.");
    });
    if (response.ok) return { response, sentAt };
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw failure(body?.error ?? { message: `status ${response.status}` });
    }
    if (!(await askForKey())) throw new Error("This server needs an API key.");
  }
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
}

function failure({ message, code }) {
  if (code !== "context_length_exceeded") return new Error(`The server says: ${message}`);
  return new Error(`The ${message}. Shorten the message or start a new chat.`);
}
