// Keeps the stars, underscores and backslashes that Markdown would take out of arithmetic, names
// and paths. Models write these without backticks, and never escape them.

// How far a rule looks to either side, which keeps a long line's cost linear.
const REACH = 200;

// These scripts put no space before or after emphasis.
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}]/u;
const OPERAND_END = /[\p{L}\p{N})\]}%°]/u;
const OPERAND_START = /[\p{L}\p{N}([{\\$√]/u;

// C:\, %APPDATA%\, .\ or \\server.
const PATH_START = /(?:(?:^|[\s("'])(?:[a-z]:|\.\.?)|%\w+%)\\|(?:^|\s)\\\\\w/i;

/** The plugin. */
export function literals(parser) {
  parser.inline.State = class extends parser.inline.State {
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const judge = { "*": stars, _: underscores }[this.src[start]];
      const end = start + run.length;
      return { ...run, ...judge?.(lineBefore(this.src, start), run.length, this.src.slice(end, end + REACH)) };
    }
  };
  parser.inline.ruler.before("escape", "backslash", backslash);
  parser.inline.ruler.before("link", "call", call);
}

/** Whether the backslash at `position` is inside a word that is a Windows path. */
export function isInPath(source, position) {
  return PATH_START.test(lineBefore(source, position + 1).split(" ").at(-1));
}

function lineBefore(source, position) {
  const near = source.slice(Math.max(0, position - REACH), position);
  return near.slice(near.lastIndexOf("\n") + 1);
}

const LITERAL = { can_open: false, can_close: false };

/** What to overrule of Markdown's verdict on a run of `length` stars. */
function stars(before, length, after) {
  const [last, next] = [before.at(-1) ?? " ", after[0] ?? " "];
  if (length > 1 && (UNSPACED.test(last) || UNSPACED.test(next))) {
    return { can_open: /\S/.test(next), can_close: /\S/.test(last) };
  }
  // A wildcard or a quoted sign: a/**/b, "*".
  if (last === next && `/"'`.includes(last)) return LITERAL;
  if (OPERAND_END.test(last)) {
    // Bold may end inside the word that it began, as in **GPU**s.
    const endsBold = length > 1 && /(?:^|[\s(])\*\*+[\p{L}\p{N}]+$/u.test(before) && /^[\p{L}(]/u.test(after);
    const isOperator = OPERAND_START.test(next) || /^[-+.]\d/.test(after);
    // Two stars before a bracket may be a power, but then nothing has opened them.
    const mayClose = endsBold || !isOperator || (length > 1 && "([".includes(next));
    return { can_open: false, ...(mayClose ? {} : { can_close: false }) };
  }
  if (length > 1) return {};
  // Wildcards and comments: src/*, /* and */, *.py, COUNT(*).
  if (last === "/") return before.endsWith("*/") ? { can_close: false } : LITERAL;
  return /[./,)]/.test(next) ? { can_open: false } : {};
}

/** The same for underscores. */
function underscores(before, length, after) {
  const isSpecialName = length === 2 && /^(?:[a-z][a-z\d_]*|[A-Z][A-Z\d_]*)__/.test(after);
  const isInName = /[./\\)\]}]$/.test(before) || after.startsWith("{");
  const isFileName = /^\w+\.\w/.test(after);
  return isSpecialName || isInName || isFileName ? { can_open: false } : {};
}

/** A backslash escapes only a sign that Markdown could have taken, and never in a path. */
function backslash(state, silent) {
  const { src, pos } = state;
  if (src[pos] !== "\\") return false;
  const [before, next] = [lineBefore(src, pos), pos + 1 < state.posMax ? src[pos + 1] : ""];
  const couldBeMarkup = /[*_`#|$~<>]/.test(next) || /^(?:\d+[.)]|[-+])$/.test(before + next);
  if (couldBeMarkup && !PATH_START.test(`${before}\\`)) return false;
  const text = /[\\*_[\]]/.test(next) ? `\\${next}` : "\\";
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
}

/** handlers[i]() is no link. */
function call(state, silent) {
  const found = state.src[state.pos] === "[" && /^\[[^[\]]*\]\(\)/.exec(state.src.slice(state.pos, state.pos + REACH));
  if (!found) return false;
  if (!silent) state.pending += "[";
  state.pos += 1;
  return true;
}
