// Finds the formulas in Markdown, and tells their dollar signs from prices and shell variables.

import { isInPath } from "./literals.js";

const LONGEST_LINES = 200;

// No formula holds its own opener, so a search that fails stops at the next one. The bounds on
// their length keep the regular expressions' stacks small.
const FORMULA = [
  /\\\((?<round>(?:[^\\`]|\\[^()]){1,10000})\\\)/,
  /\\\[(?<square>(?:[^\\`]|\\[^[\]]){1,10000})\\\]/,
  /\$\$(?<double>(?:[^\\`$]|\\[^]){1,10000})\$\$(?!\$)/,
  /\$(?<single>(?:[^\\`$\n]|\\.){1,1000})\$/,
].map((form) => form.source).join("|");
const FORMULA_HERE = new RegExp(FORMULA, "y");
const ENVIRONMENT = /^\\begin\{((?:equation|align|alignat|aligned|gather|cases|array|[pbv]?matrix)\*?)\}/;

// The parser has replaced every NUL by the time that this one stands in for a bar.
const HIDDEN_BAR = "\0";

/** The plugin. It adds the token "formula", whose `meta` is { source, tex, display }. An
 * unfinished formula has no `tex`. */
export function formulas(parser) {
  parser.core.ruler.before("block", "hide_bars", hideBars);
  parser.core.ruler.after("block", "restore_bars", restoreBars);
  parser.block.ruler.before("lheading", "formula_lines", formulaLines, { alt: ["paragraph"] });
  parser.inline.ruler.before("backslash", "formula", formula);
}

/** The formula that starts at `start`, or null. */
function read(text, start) {
  FORMULA_HERE.lastIndex = start;
  const found = FORMULA_HERE.exec(text);
  if (!found) return null;
  const [source] = found;
  const { round, square, double, single } = found.groups;
  const tex = round ?? square ?? double ?? single;
  const before = text.slice(Math.max(0, start - 2), start);
  const after = text.slice(start + source.length, start + source.length + 3);
  const display = Boolean(square ?? double);
  if (!tex.trim() || before.endsWith("$")) return null;
  if (single && !isBetweenDollars(before, tex, after)) return null;
  // Within a line, these are also a price range, the shell's process id, or escaped brackets.
  const standsAlone = /(^|\n)$/.test(before) && /^(\n|$)/.test(after);
  const isBracketed = /^\\\[(?:\d+|\w[\w ]+)\\\]$/.test(source);
  if (display && !standsAlone && (isProse(tex) || isBracketed)) return null;
  return { source, tex, display };
}

// Words in a row, one word alone, and the space between a table's cells.
const PROSE = [/[\w.,;:] [a-z]{2,} \w|[a-z]{3} [a-z]{2}/, /^\W*(?:[a-z]{4,}|and|or|to|vs)\W*$/, /^ *\|(?: .*\|)? *$/];
const hasCommand = (tex) => /\\[a-z]/i.test(tex);
const isProse = (tex) => !hasCommand(tex) && PROSE.some((sign) => sign.test(tex));

function isBetweenDollars(before, tex, after) {
  // US$5, $HOME$PATH, ${a}${b} and $5-$10 are no formulas, but "the $n$th" has one.
  if (/\w$/.test(before) || /^(?!(?:th|st|nd|rd|s)\b)[\w{$]/.test(after)) return false;
  // A price or a variable may come before a backslash: "$5 for \(x\) or $", "$HOME\bin;$".
  if (/^\d[^\\]* [a-z]{2,} |^(?:[A-Z_]{3,}|env:\w+)\\/.test(tex)) return false;
  if (hasCommand(tex)) return true;
  const [spaceFirst, spaceLast] = [/^\s/.test(tex), /\s$/.test(tex)];
  if (spaceFirst !== spaceLast || isProse(tex)) return false;
  // "5 $ + 10 $" and "$ 5 + $ 10" are prices.
  if (spaceFirst && (/\d $/.test(before) || /^ \d/.test(after))) return false;
  // Nor does a formula start or end as these would: "($), ($)", "$a=$?", "$(date)$(id)".
  return !/^[)"',]|\w[-/:,=@]$|[("]$/.test(tex) && !(tex.startsWith("(") && after.startsWith("("));
}

function formula(state, silent) {
  const { src, pos, posMax } = state;
  if (src[pos] !== "$" && (src[pos] !== "\\" || isInPath(src, pos))) return false;
  const found = read(src, pos);
  if (found && pos + found.source.length <= posMax) {
    if (!silent) state.push("formula", "", 0).meta = found;
    state.pos += found.source.length;
    return true;
  }
  // The rest of an unfinished formula is not Markdown.
  const unfinished = !silent && /^\\\((?:(?!\\[()])[^\n]){0,1000}$/.exec(src.slice(pos, Math.min(posMax, pos + 1003)));
  if (!unfinished) return false;
  state.pending += unfinished[0];
  state.pos += unfinished[0].length;
  return true;
}

/** Takes the lines of a displayed formula together, or else "- b" in it would start a list and "="
 * make a heading. */
function formulaLines(state, first, end, silent) {
  const line = (index) => state.src.slice(state.bMarks[index] + state.tShift[index], state.eMarks[index]);
  const opening = line(first).trimEnd();
  const closer = awaitedCloser(opening);
  if (!closer || state.sCount[first] - state.blkIndent >= 4) return false;

  let next = first + 1;
  let closed = opening.includes(closer) && closer !== "$$";
  while (!closed && next < Math.min(end, first + LONGEST_LINES) && /^(?!```|~~~)./.test(line(next))) {
    closed = line(next++).includes(closer);
  }
  const leadsLine = /^(?:\$\$|\\\[)(?:$|.*[\\^_=])|^\\begin/.test(opening);
  if (!leadsLine && !(closed && line(next - 1).startsWith(closer))) return false;
  if (silent) return true;

  const source = showBars(state.getLines(first, next, state.blkIndent, false).trim());
  state.push("paragraph_open", "p", 1).map = [first, next];
  if (!closed) state.push("formula", "", 0).meta = { source, display: true };
  else if (ENVIRONMENT.test(source)) state.push("formula", "", 0).meta = { source, tex: source, display: true };
  else Object.assign(state.push("inline", "", 0), { content: source, children: [] });
  state.push("paragraph_close", "p", -1);
  state.line = next;
  return true;
}

/** What would end the displayed formula that `line` opens at its start or its end, if it does. */
function awaitedCloser(line) {
  const environment = ENVIRONMENT.exec(line);
  if (environment) return `\\end{${environment[1]}}`;
  if (line.endsWith("\\[") || (line.startsWith("\\[") && !line.includes("\\]"))) return "\\]";
  const isOpen = (line.startsWith("$$") || line.endsWith("$$")) && line.split("$$").length % 2 === 0;
  return isOpen ? "$$" : null;
}

/** Keeps the bars of $|x|$ and `a | b` from splitting a table's cell. */
function hideBars(state) {
  const hide = (text) => text.replaceAll("|", HIDDEN_BAR);
  state.src = state.src.replace(/^[ >]*\|.*/gm, (row) => {
    const spans = /`[^`]*`|\\\\|\\\$|\$|\\[([]/g;
    let [result, done] = ["", 0];
    for (let found; (found = spans.exec(row)); ) {
      const isCode = found[0].startsWith("`");
      const span = isCode ? found[0] : read(row, found.index)?.source;
      // An escaped bar in code is left to the table, which takes the backslash off.
      if (!span || (isCode && /\\\||^` ?\|/.test(span))) continue;
      result += row.slice(done, found.index) + hide(span);
      done = spans.lastIndex = found.index + span.length;
    }
    return result + row.slice(done);
  });
}

const showBars = (text) => text.replaceAll(HIDDEN_BAR, "|");

function restoreBars({ tokens }) {
  for (const token of tokens) token.content = showBars(token.content);
}
