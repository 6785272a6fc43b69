// This shows where the time of each run's steps goes: on average, and step by step.

const PHASES = [
  { name: "Weight sync", color: "#7a5af0", metrics: ["train/prepare_for_generation/total", "train/prepare_for_training"] },
  { name: "Waiting for generation", color: "#2f6fde", metrics: ["train/exposed_generation"] },
  { name: "Log-probabilities", color: "#6cc5e8", metrics: ["train/policy_and_reference_logprobs", "train/mismatch_probe"] },
  { name: "Training", color: "#12a170", metrics: ["train/policy_training"] },
  // An asynchronous run scores while it trains, so scoring gets at most what is left of the step.
  { name: "Rewards", color: "#e8a20a", metrics: ["train/reward_calculation"], isCapped: true },
  { name: "Other", color: "#9aa3b0", metrics: ["train/total_step_time"], isCapped: true },
  // These two are not part of `total_step_time`.
  { name: "Validation", color: "#c23b8f", metrics: ["validation/total_validation_time"] },
  { name: "Checkpoints", color: "#8a5a3c", metrics: ["train/checkpointing"] },
];

/** Return each chosen step with the `seconds` of each of `PHASES`, none of which is counted twice. */
function timedSteps(run) {
  const byStep = (metric) => new Map(pointsOf(run, `timing/${metric}`).map(({ step, value }) => [step, value]));
  const curves = PHASES.map((phase) => phase.metrics.map(byStep));
  const totals = pointsOf(run, "timing/train/total_step_time").filter(({ step }) => inRange(step));
  return totals.map(({ step, value: total }) => {
    let left = total ?? 0;
    const seconds = PHASES.map((phase, index) => {
      const logged = sum(curves[index].map((curve) => curve.get(step) ?? 0));
      const taken = phase.isCapped ? Math.max(Math.min(logged, left), 0) : logged;
      left -= taken;
      return taken;
    });
    return { step, seconds };
  });
}

const meanSeconds = (steps) => PHASES.map((_, index) => sum(steps.map(({ seconds }) => seconds[index])) / steps.length);

/** Return a table's line for each phase that took any time. */
function phaseLines(seconds) {
  return PHASES.flatMap(({ name, color }, index) => {
    const share = `${Math.round((100 * seconds[index]) / sum(seconds))}%`;
    return seconds[index] > 0 ? [[swatch(color), name, `${formatted(seconds[index], 3)} s`, share]] : [];
  });
}

/** Draw stacked bars. Where steps are narrower than a few pixels, a bar is the mean of several. */
function drawPhases(container, steps) {
  const bars = new Chart(container, [0, 1]).columns(steps, 4).map((column) => ({ column, seconds: meanSeconds(column) }));
  const chart = new Chart(container, [0, Math.max(...bars.map(({ seconds }) => sum(seconds))) * 1.05 || 1]);
  for (const { column, seconds } of bars) {
    const span = (column.at(-1).step - column[0].step + 1) * chart.stepWidth;
    const width = span > 6 ? span * 0.86 : span;
    const x = chart.x(column[0].step - 0.5) + (span - width) / 2;
    let below = 0;
    PHASES.forEach(({ color }, index) => {
      const y = chart.y(below + seconds[index]);
      if (seconds[index] > 0) chart.add("rect", { class: "phase", x, y, width, height: chart.y(below) - y, fill: color });
      below += seconds[index];
    });
  }
  chart.interact(steps, (step) => phaseLines(nearest(steps, step).seconds));
}

function drawTimings() {
  byId("timings").replaceChildren();
  for (const run of shownRuns()) {
    const steps = timedSteps(run);
    if (!steps.length) continue;
    const mean = meanSeconds(steps);
    const rows = phaseLines(mean).map((cells) => make("tr", ...cells.map((cell) => make("td", cell))));
    const plot = make("div.plot");
    const title = make("strong", swatch(run.color), run.name);
    const caption = make("figcaption", title, make("span", `${formatted(sum(mean), 3)} s a step`));
    byId("timings").append(make("figure.card.timing", caption, make("table", ...rows), plot));
    drawPhases(plot, steps);
  }
}
