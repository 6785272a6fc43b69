// This shows each metric as a chart, with one line for each run.

const MAIN_METRICS = new Map([
  ["train/reward", "Reward"],
  ["validation/accuracy", "Validation reward"],
  ["validation/val_loss", "Validation loss"],
  ["validation/loss", "Validation loss"],
  ["train/accuracy", "Pairs in the right order"],
  ["train/approx_entropy", "Entropy"],
  ["train/kl_penalty", "KL from the reference"],
  ["train/mean_gen_tokens_per_sample", "Reply length"],
  ["train/truncation_rate", "Truncated"],
  ["train/gen_kl_error", "Mismatch KL"],
  ["train/loss", "Loss"],
  ["train/grad_norm", "Gradient norm"],
  ["train/lr", "Learning rate"],
  ["performance/tokens_per_sec", "Tokens per second"],
]);
const SFT_ONLY = ["train/lr", "performance/tokens_per_sec"]; // GRPO has enough main metrics without these.
const REWARD_TERM = /^train\/reward\/([^/]+)$/;
const SOURCE_SCORE = /^validation\/sets\/(.+)\/mean_reward$/;
const MOST_CHARTS = 60; // A large cluster logs thousands of metrics.
const FEW_POINTS = 16; // A curve with no more points has dots, and is smoothed only beside a longer one.

/** A chart is drawn when it scrolls into view. */
const chartObserver = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      chartObserver.unobserve(target);
      drawMetric(target, target.dataset.metric);
    }
  },
  { rootMargin: "300px" },
);

function pointsOf(run, metric) {
  const { steps, values } = run.curves.get(metric) ?? { steps: [] };
  return steps.map((step, index) => ({ step, value: values[index] }));
}

/** Return an exponential moving average, corrected so that it does not start from 0. */
function smoothed(points, decay) {
  let total = 0;
  let weight = 0;
  return points.map(({ step, value }) => {
    if (value == null) return { step, value };
    total = total * decay + value;
    weight = weight * decay + 1;
    return { step, value: total / weight };
  });
}

function drawMetric(container, metric) {
  const isShown = (point) => inRange(point.step);
  // All runs are smoothed alike. A smoothed curve lags, so a raw one would seem to be ahead of it.
  const isLong = shownRuns().some((run) => pointsOf(run, metric).length > FEW_POINTS);
  const decay = isLong && !metric.startsWith("validation/") ? +byId("smoothing").value : 0;
  const lines = shownRuns().map((run) => {
    const all = pointsOf(run, metric);
    return { run, points: all.filter(isShown), smooth: decay ? smoothed(all, decay).filter(isShown) : null };
  });
  const everyPoint = lines.flatMap((line) => line.points);
  const drawn = [...everyPoint, ...lines.flatMap((line) => line.smooth ?? [])];
  const chart = new Chart(container, paddedRange(drawn.map((point) => point.value).filter((value) => value != null)));
  for (const { run, points, smooth } of lines) {
    const opacity = smooth ? 0.22 : 1;
    chart.line(points, { stroke: run.color, opacity });
    if (smooth) chart.line(smooth, { stroke: run.color });
    for (const { step, value } of points.length <= FEW_POINTS ? points : []) {
      if (value != null) chart.add("circle", { cx: chart.x(step), cy: chart.y(value), r: 2.5, fill: run.color, opacity });
    }
    for (const [{ step }] of chart.columns(points.filter((point) => point.value == null), 8)) {
      chart.add("text", { class: "not-finite", x: chart.x(step), y: MARGIN.top + 4, "text-anchor": "middle" }, "×");
    }
  }
  chart.interact(everyPoint, (step) =>
    lines.flatMap(({ run, points }) => {
      const point = points.find((candidate) => candidate.step === step);
      return point ? [[swatch(run.color), run.name, formatted(point.value, 5)]] : [];
    }),
  );
}

function titleOf(metric) {
  const hasPairs = shownRuns().some((run) => run.curves.has("train/accuracy"));
  if (metric === "validation/accuracy" && hasPairs) return "Validation accuracy";
  const named = metric.replace(REWARD_TERM, "Reward: $1").replace(SOURCE_SCORE, "Validation: $1");
  return MAIN_METRICS.get(metric) ?? named;
}

function metricCard(metric) {
  const plot = make("div.plot");
  plot.dataset.metric = metric;
  chartObserver.observe(plot);
  const latest = shownRuns().flatMap((run) => {
    const point = pointsOf(run, metric).findLast(({ step }) => inRange(step));
    return point ? [styled(make("span", formatted(point.value, 3)), { color: run.color })] : [];
  });
  const title = make("strong", titleOf(metric));
  title.title = metric;
  return make("figure.card", make("figcaption", title, ...latest.slice(0, 4)), plot);
}

function metricCards(metrics) {
  const more = metrics.length - MOST_CHARTS;
  const note = more > 0 ? [make("p.hint", `Search to find the other ${counted(more, "metric")}.`)] : [];
  return [...metrics.slice(0, MOST_CHARTS).map(metricCard), ...note];
}

/** Return the metrics to show first: the main ones, with each reward and each source's score. */
function mainMetrics(metrics) {
  const isZero = (metric) => shownRuns().every((run) => pointsOf(run, metric).every(({ value }) => value === 0));
  const parts = (pattern) => metrics.filter((metric) => pattern.test(metric)).slice(0, 8);
  const partsOf = new Map([
    ["train/reward", parts(REWARD_TERM)],
    ["validation/accuracy", parts(SOURCE_SCORE)],
  ]);
  return [...MAIN_METRICS.keys()]
    .filter((metric) => metrics.includes(metric))
    .filter((metric) => !SFT_ONLY.includes(metric) || !metrics.includes("train/reward"))
    .filter((metric) => metric !== "train/kl_penalty" || !isZero(metric)) // It is 0 with no reference.
    .flatMap((metric) => [metric, ...(partsOf.get(metric)?.length > 1 ? partsOf.get(metric) : [])]);
}

function drawCurves() {
  chartObserver.disconnect();
  const metrics = [...new Set(shownRuns().flatMap((run) => [...run.curves.keys()]))].sort();
  const query = byId("metric-search").value.trim().toLowerCase();
  const matches = (metric) => `${metric} ${titleOf(metric)}`.toLowerCase().includes(query);
  byId("main-charts").replaceChildren(...metricCards(query ? metrics.filter(matches) : mainMetrics(metrics)));

  const others = byId("other-metrics");
  const prefixOf = (metric) => metric.split("/")[0];
  const prefixes = others.open ? [...new Set(metrics.map(prefixOf))].reverse() : [];
  others.lastChild.replaceChildren(
    ...prefixes.flatMap((prefix) => [
      make("h3", prefix),
      make("div.charts", ...metricCards(metrics.filter((metric) => prefixOf(metric) === prefix))),
    ]),
  );
}

function setUpCurves() {
  const longest = Math.max(...view.runs.map((run) => run.last - run.first));
  byId("smoothing").value = longest > 200 ? 0.9 : 0.6;
  byId("smoothing").parentElement.hidden = longest < FEW_POINTS;
  byId("smoothing").oninput = byId("metric-search").oninput = byId("other-metrics").ontoggle = drawCurves;
}
