// Ids that no other tab or browser will choose.

/** Not crypto.randomUUID, which is missing when another machine serves the page over HTTP. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
