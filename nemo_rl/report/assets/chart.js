// This draws a chart over steps as SVG, and lets the reader hover, click and zoom in it.

const MARGIN = { left: 48, right: 12, top: 8, bottom: 20 };
const CHART_HEIGHT = 140;
const SHORTEST_DRAG = 5; // A drag of fewer pixels is a click.

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Return about `count` round numbers from `low` to `high`, at least `smallest` apart. */
function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  const length = Math.floor(high / gap) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * gap);
}

/** Return the range of `values` with some room at both ends, even if they are all equal. */
function paddedRange(values) {
  const low = values.reduce((lowest, value) => Math.min(lowest, value), values[0] ?? 0);
  const high = values.reduce((highest, value) => Math.max(highest, value), low);
  const isFlat = high - low <= Math.abs(high) * 1e-9;
  const room = isFlat ? Math.abs(high) * 0.1 || 1 : high * 0.06 - low * 0.06;
  return [low >= 0 ? Math.max(low - room, 0) : low - room, high + room];
}

/** Return the point of `points` whose step is nearest to `step`. */
function nearest(points, step) {
  const distance = (point) => Math.abs(point.step - step);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
}

/** This is a pair of axes in `container`: the chosen steps across, and `low` to `high` upward. */
class Chart {
  constructor(container, [low, high]) {
    const right = container.clientWidth - MARGIN.right;
    const bottom = CHART_HEIGHT - MARGIN.bottom;
    // Half a step of room at each end keeps the first and last bars whole.
    const start = view.first - 0.5;
    const stepWidth = (right - MARGIN.left) / (view.last - view.first + 1);
    this.stepWidth = stepWidth;
    this.x = (step) => MARGIN.left + (step - start) * stepWidth;
    this.y = (value) => bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top);
    this.stepAt = (x) => Math.min(Math.max(Math.round(start + (x - MARGIN.left) / stepWidth), view.first), view.last);
    this.svg = shape("svg", { width: container.clientWidth, height: CHART_HEIGHT });
    container.replaceChildren(this.svg);

    // Labels get enough digits to tell 1.0001 from 1.0002.
    const digits = 2 + Math.max(0, Math.ceil(Math.log10(Math.max(-low, high) / (high - low))));
    for (const value of ticks(low, high, 5)) {
      const y = this.y(value);
      this.add("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y, y2: y });
      this.add("text", { x: MARGIN.left - 6, y: y + 3, "text-anchor": "end" }, formatted(value, digits));
    }
    for (const step of ticks(start, view.last + 0.5, Math.max(right / 60, 2), 1)) {
      this.add("text", { x: this.x(step), y: CHART_HEIGHT - 5, "text-anchor": "middle" }, formatted(step, 7));
    }
  }

  add(tag, attributes, ...children) {
    return this.svg.appendChild(shape(tag, attributes, ...children));
  }

  /** Draw a line through `points`, broken where a value is null. */
  line(points, attributes) {
    let path = "";
    let isBroken = true;
    for (const { step, value } of this.thinned(points)) {
      // The "h0" gives a lone point a dot.
      if (value != null) path += `${isBroken ? "M" : "L"}${this.x(step).toFixed(1)},${this.y(value).toFixed(1)}h0`;
      isBroken = value == null;
    }
    this.add("path", { class: "line", d: path, ...attributes });
  }

  /** Keep only the lowest and highest point in each pixel, so a long run is quick and keeps its spikes. */
  thinned(points) {
    if (this.stepWidth >= 0.5) return points;
    return this.columns(points, 1).flatMap((column) => {
      const sorted = column.filter((point) => point.value != null).sort((a, b) => a.value - b.value);
      return sorted.length ? [sorted[0], sorted.at(-1)].sort((a, b) => a.step - b.step) : [column[0]];
    });
  }

  /** Split `points` into lists of those that fall into the same column of `width` pixels. */
  columns(points, width) {
    const columns = new Map();
    for (const point of points) {
      const column = Math.floor(this.x(point.step) / width);
      if (!columns.has(column)) columns.set(column, []);
      columns.get(column).push(point);
    }
    return [...columns.values()];
  }

  /** Follow the pointer. `linesAt(step)` gives the tooltip's lines for the nearest of `points`. */
  interact(points, linesAt) {
    const band = this.add("rect", { class: "band", y: MARGIN.top, height: CHART_HEIGHT - MARGIN.top - MARGIN.bottom });
    const xOf = (event) => event.clientX - this.svg.getBoundingClientRect().left;
    const stepOf = (event) => nearest(points, this.stepAt(xOf(event)))?.step ?? view.first;
    const mark = (x, width) => {
      band.setAttribute("x", x);
      band.setAttribute("width", width);
    };
    let pressed = null;
    let pendingClick;
    this.svg.onpointerdown = (event) => {
      pressed = xOf(event);
      this.svg.setPointerCapture(event.pointerId);
    };
    this.svg.onpointermove = (event) => {
      const step = stepOf(event);
      if (pressed == null) mark(this.x(step) - 1, 2);
      else mark(Math.min(pressed, xOf(event)), Math.abs(pressed - xOf(event)));
      showTooltip(event, `Step ${step}`, linesAt(step));
    };
    this.svg.onpointerup = (event) => {
      if (pressed == null) return;
      const ends = [pressed, xOf(event)].sort((a, b) => a - b);
      const step = stepOf(event);
      pressed = null;
      clearTimeout(pendingClick);
      if (ends[1] - ends[0] >= SHORTEST_DRAG) chooseSteps(...ends.map(this.stepAt));
      else pendingClick = setTimeout(() => showStep(step), 250); // A second click may follow.
    };
    this.svg.ondblclick = () => {
      clearTimeout(pendingClick);
      chooseSteps();
    };
    this.svg.onpointerleave = () => {
      mark(0, 0);
      hideTooltip();
    };
  }
}
