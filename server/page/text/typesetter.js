// Has a worker typeset formulas and colour code. Unlucky input can keep either library busy for
// long, and only a worker can be stopped.

const PATIENCE_MS = 3000;
const LONGEST_MARKUP_CHARACTERS = 1_000_000;

const ADDRESS = new URL("worker.js", import.meta.url).href;
const policy = self.trustedTypes?.createPolicy("typesetter", { createScriptURL: () => ADDRESS });

let worker;
let queue = Promise.resolve();

/** Resolves to the library's markup for `job`, or to null if it has none or took too long. */
export function typeset(job) {
  return (queue = queue.then(() => run(job)));
}

function run(job) {
  worker ??= new Worker(policy?.createScriptURL("") ?? ADDRESS, { type: "module" });
  return new Promise((resolve) => {
    let timer;
    const abandon = () => {
      clearTimeout(timer);
      worker.terminate();
      worker = undefined;
      resolve(null);
    };
    worker.onerror = abandon;
    worker.onmessage = ({ data: { started, unloadable, markup } }) => {
      clearTimeout(timer);
      if (started) timer = setTimeout(abandon, PATIENCE_MS);
      else if (unloadable) abandon();
      else resolve(markup?.length <= LONGEST_MARKUP_CHARACTERS ? markup : null);
    };
    worker.postMessage(job);
  });
}

const NAMESPACES = { math: "http://www.w3.org/1998/Math/MathML", svg: "http://www.w3.org/2000/svg" };
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };
const unescaped = (text) => text.replace(/&[#\w]+;/g, (entity) => ENTITIES[entity] ?? entity);

/** The nodes for markup from `typeset`. The page's policy forbids the browser's own HTML parser,
 * and style attributes; both libraries write only closed tags, quoted values and five entities. */
export function nodesOf(markup) {
  const root = document.createElement("span");
  let parent = root;
  for (const [, closing, tag, attributes, text] of markup.matchAll(/<(\/?)(\w+)([^>]*)>|([^<]+)/g)) {
    if (text) parent.append(unescaped(text));
    else if (closing) parent = parent.parentNode;
    else {
      const node = parent.appendChild(document.createElementNS(NAMESPACES[tag] ?? parent.namespaceURI, tag));
      for (const [, name, , value] of attributes.matchAll(/([\w-]+) ?=(["'])(.*?)\2/gs)) {
        if (name === "style") node.style.cssText = unescaped(value);
        else if (name !== "xmlns") node.setAttribute(name, unescaped(value));
      }
      if (!attributes.endsWith("/")) parent = node;
    }
  }
  return [...root.childNodes];
}
