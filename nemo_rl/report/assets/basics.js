// These are the page's shared state and small helpers. page.py joins all scripts into one module.

const RUN_COLORS = ["#2f6fde", "#e8710a", "#12a170", "#c23b8f", "#7a5af0", "#b08800", "#0e9db5", "#d93a3a"];

/** This is what the reader has chosen for the whole page. `main` fills it in. */
const view = { runs: [], first: 0, last: 0 };

const byId = (id) => document.getElementById(id);
const shownRuns = () => view.runs.filter((run) => run.shown);
const inRange = (step) => view.first <= step && step <= view.last;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Make an element, such as `make("div.card", child, "text")`. Strings become text nodes, so no text
 * from a log is ever read as HTML. A child that is false, null or undefined is left out.
 */
function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== false && child != null));
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

const swatch = (color) => styled(make("i.swatch"), { background: color });

/** Format a number briefly. The logs have null for a number that is not finite. */
function formatted(value, digits = 4) {
  if (value == null || !Number.isFinite(value)) return "NaN";
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return rounded.toExponential().replace("+", "");
  if (size >= 1e4) {
    return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits });
  }
  return String(rounded);
}

/** Undo `pack` in selection.py. */
async function unpack(packed) {
  const characters = atob(packed);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

/** Show `lines` beside the pointer, each being a list of cells. */
function showTooltip(event, title, lines) {
  const tooltip = byId("tooltip");
  const rows = lines.map((cells) => make("tr", ...cells.map((cell) => make("td", cell))));
  tooltip.replaceChildren(make("strong", title), make("table", ...rows));
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = event.clientX + 16 + width < innerWidth ? event.clientX + 16 : event.clientX - 16 - width;
  const top = Math.min(event.clientY + 12, innerHeight - height - 4);
  styled(tooltip, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}
