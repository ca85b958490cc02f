// Makes and updates nodes. A string always becomes a text node: nothing here parses HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, className = "quiet") {
  return element("button", { type: "button", className, onclick }, label);
}

export function setText(node, text) {
  patch(node, [new Text(text)]);
}

/** Makes `parent`'s children from `start` on equal to `wanted`. Nodes that can stay do, and with
 * them the reader's selection and scroll position. */
export function patch(parent, wanted, start = 0) {
  const present = [...parent.childNodes].slice(start);
  for (const node of present.slice(wanted.length)) node.remove();
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}
