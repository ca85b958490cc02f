// Watches the server: whether it answers, which models it has, and its figures.

import { fetchDefaults, fetchHealth, fetchModels, loadModel, OutageError } from "../api.js";
import { setSetting } from "./settings.js";
import { changed, notify, state } from "./state.js";

const POLL_MS = 1500;

const { server } = state;
let timer;
let latestPoll = 0;
/** What /health said of the models when they were last listed. */
let listedAt = null;

export function watchServer() {
  document.addEventListener("visibilitychange", () => document.hidden || refreshHealth());
  return introduce();
}

/** Unlike /health, the list of models asks for the key if one is needed. */
export async function introduce() {
  await listModels();
  await refreshHealth();
}

/** The entry of /v1/models that answers: the chosen one if it is still there, or the default. */
export function chosenModel() {
  return server.models.find(({ id }) => id === state.settings.model) ?? server.models[0];
}

export async function chooseModel(id) {
  setSetting("model", id);
  notify("error");
  server.loading = id;
  await loadModel(id).catch(showFailure);
  await listModels();
  if (server.loading === id) server.loading = null;
  await refreshHealth();
}

export function showFailure(error) {
  notify("error", { text: error.message, isOutage: error instanceof OutageError });
}

export async function refreshHealth() {
  const poll = ++latestPoll;
  const outage = state.notices.error?.isOutage && state.notices.error;
  const health = await fetchHealth();
  if (poll !== latestPoll) return health;
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refreshHealth(), POLL_MS);
  server.health = health;
  if (health?.status === "ok" && outage && outage === state.notices.error) {
    // A server that is shutting down may answer once more, so one answer is not enough.
    if (outage.wasAnswered) notify("error");
    outage.wasAnswered = true;
  }
  if (health?.status !== "ok" && outage) outage.wasAnswered = true;
  changed();
  const models = health?.model ? JSON.stringify([health.model, health.models]) : null;
  if (models === listedAt) return health;
  listedAt = models;
  if (models) await listModels();
  return health;
}

async function listModels() {
  try {
    server.models = await fetchModels();
    changed();
    server.defaults = server.models.length ? await fetchDefaults(chosenModel().id) : {};
  } catch {
    // The header tells why this failed, and the next poll tries again.
    listedAt = null;
  }
  changed();
}
