// Runs KaTeX and highlight.js, each loaded when first needed. typesetter.js is the other end.

const LIBRARIES = {
  async formula() {
    await import("../vendor/katex/katex.min.js");
    return ({ tex, display }) => {
      // KaTeX would allocate as many columns as the formula asks for.
      if (/\\begin\s*\{align(?:ed)?at\*?\}(?!\s*\{\d\d?\})/.test(tex)) return null;
      // It counts expansions but not their size, and a formula's own macros can be large.
      const hasMacros = /\\(?:[gex]?def|let|futurelet|(?:re)?newcommand|providecommand)/.test(tex);
      const limits = { maxSize: 20, maxExpand: hasMacros ? 50 : 1000 };
      return self.katex.renderToString(tex, { displayMode: display, strict: "ignore", ...limits });
    };
  },

  async code() {
    const { default: highlighter } = await import("../vendor/highlight/highlight.min.js");
    highlighter.registerAliases(["cuda", "metal"], { languageName: "cpp" });
    return ({ text, language }) =>
      highlighter.getLanguage(language) ? highlighter.highlight(text, { language }).value : null;
  },
};

const loaded = {};

self.onmessage = async ({ data: job }) => {
  let render;
  try {
    render = await (loaded[job.kind] ??= LIBRARIES[job.kind]());
  } catch {
    return self.postMessage({ unloadable: true });
  }
  self.postMessage({ started: true });
  try {
    self.postMessage({ markup: render(job) });
  } catch {
    self.postMessage({ markup: null });
  }
};
