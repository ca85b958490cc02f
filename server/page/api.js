// The server's routes. Every failure is an Error whose message can be shown.

import { askForKey, authorization } from "./frame/key.js";

const HEALTH_TIMEOUT_MS = 10_000;

/** A failure that is over once the server is back. */
export class OutageError extends Error {}

export async function fetchModels() {
  const { data } = await (await request("v1/models")).json();
  return data.filter(({ kind }) => kind === "chat");
}

/** The sampling values that a loaded model uses when a request gives none. */
export async function fetchDefaults(model) {
  const props = await (await request(`props?${new URLSearchParams({ model })}`)).json();
  return props.default_generation_settings.params ?? {};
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

/** Resolves once the model is loaded. */
export async function loadModel(model) {
  await (await post("api/generate", { model })).text();
}

/** Resolves to the stream's chunks, once the server has accepted the request. */
export async function openChat(body, signal) {
  return readChunks(await post("v1/chat/completions", body, signal));
}

export async function endThinking(id) {
  await post("v1/chat/completions/control", { id, action: "reasoning_end" });
}

function post(path, body, signal) {
  return request(path, { method: "POST", body: JSON.stringify(body), signal });
}

async function request(path, options = {}) {
  for (;;) {
    const headers = { "content-type": "application/json", ...authorization() };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new OutageError("The server cannot be reached. Check that ds4-server is running.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw failure(body?.error ?? `status ${response.status}`);
    }
    if (!(await askForKey())) throw new Error("This server needs an API key.");
  }
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new OutageError("The connection to the server was lost.");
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

/** `error` is an object on OpenAI's routes, and a string on Ollama's. */
function failure(error) {
  const { message = error, code } = error;
  if (code === "context_length_exceeded") {
    return new Error(`The ${message}. Shorten the message or start a new chat.`);
  }
  return new (/shutting down/.test(message) ? OutageError : Error)(`The server says: ${message}`);
}
