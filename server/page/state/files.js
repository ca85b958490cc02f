// Reads the files that a user attaches. An attachment is {id, name, kind, data}, where `data` is
// the text of a "text" or the data: URL of an "image". An error's message says what is wrong with
// "it", and the caller names the file.

import { newId } from "../ids.js";

const MEGABYTE = 2 ** 20;
const MAX_TEXT_MB = 2;
const MAX_IMAGE_MB = 50;
const SERVED_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every request carries all of a conversation's images, and the server takes 32 MB.
const UNCHANGED_IMAGE_MB = 1;
const MAX_PIXELS = 4e6;
const JPEG_QUALITY = 0.9;

export function isImage(file) {
  return file.type.startsWith("image/") && file.type !== "image/svg+xml";
}

export async function readAttachment(file) {
  const kind = isImage(file) ? "image" : "text";
  const data = await (kind === "image" ? readImage(file) : readText(file, MAX_TEXT_MB));
  return { id: newId(), name: file.name, kind, data };
}

/** The file's UTF-8 text, without a byte order mark and with plain line ends. */
export async function readText(file, maxMegabytes) {
  refuseOver(file, maxMegabytes);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error("it is a folder, or cannot be read");
  });
  const notText = new Error("it is not UTF-8 text");
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw notText;
  }
  // UTF-16 and some binary files are valid UTF-8, but full of control characters.
  if (/[\0-\x06]/.test(text)) throw notText;
  if (!text) throw new Error("it is empty");
  return text.replaceAll("\r\n", "\n");
}

async function readImage(file) {
  refuseOver(file, MAX_IMAGE_MB);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("it is damaged, or this browser cannot read its kind of image");
  });
  try {
    const isSmall = file.size <= UNCHANGED_IMAGE_MB * MEGABYTE;
    return isSmall && SERVED_TYPES.includes(file.type) ? await dataUrl(file) : asJpeg(bitmap);
  } finally {
    bitmap.close();
  }
}

function asJpeg(bitmap) {
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.floor(bitmap.width * scale));
  canvas.height = Math.max(1, Math.floor(bitmap.height * scale));
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("it cannot be read"));
    reader.readAsDataURL(file);
  });
}

function refuseOver(file, megabytes) {
  if (file.size > megabytes * MEGABYTE) throw new Error(`it is larger than ${megabytes} MB`);
}
