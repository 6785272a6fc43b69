// This unpacks the data, sets up the header and the table of configs, and draws the page.

function drawPage() {
  hideTooltip();
  drawCurves();
  drawTimings();
  drawConfigs();
  listGroups();
}

/** Limit the whole page to a range of steps. An end that is left out or NaN is that of the runs. */
function chooseSteps(first = NaN, last = NaN) {
  const runs = shownRuns().length ? shownRuns() : view.runs;
  const ends = [
    Number.isNaN(first) ? Math.min(...runs.map((run) => run.first)) : first,
    Number.isNaN(last) ? Math.max(...runs.map((run) => run.last)) : last,
  ];
  [view.first, view.last] = ends.sort((a, b) => a - b);
  view.isZoomed = !(Number.isNaN(first) && Number.isNaN(last));
  byId("first-step").value = view.first;
  byId("last-step").value = view.last;
  byId("all-steps").disabled = !view.isZoomed;
  byId("step").value = "";
  drawPage();
}

function runSwitch(run) {
  const box = styled(make("input"), { accentColor: run.color });
  Object.assign(box, { type: "checkbox", checked: true });
  box.onchange = () => {
    run.shown = box.checked;
    if (view.isZoomed) drawPage();
    else chooseSteps();
  };
  const label = make("label.run", box, run.name);
  label.title = run.config.get("policy.model_name") ?? "";
  return label;
}

function configTable(keys, runs) {
  const head = make("tr", make("th"), ...runs.map((run) => make("th", swatch(run.color), run.name)));
  const row = (key) => make("tr", make("td", key), ...runs.map((run) => make("td", run.config.get(key) ?? "")));
  return make("div.card.config", make("table", head, ...keys.map(row)));
}

/** Show the keys in which the runs differ, and all keys on request. */
function drawConfigs() {
  const runs = shownRuns();
  const keys = [...new Set(runs.flatMap((run) => [...run.config.keys()]))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.config.get(key))).size > 1);
  byId("configs").replaceChildren(
    ...(differing.length ? [make("h3", "Where the runs differ"), configTable(differing, runs)] : []),
    make("details", make("summary", "All keys"), configTable(keys, runs)),
  );
}

async function main() {
  const { runs, groups } = await unpack(byId("index").textContent);
  view.runs = runs.map((run, index) => ({
    ...run,
    curves: new Map(Object.entries(run.curves)),
    config: new Map(Object.entries(run.config)),
    color: RUN_COLORS[index] ?? `hsl(${index * 137.5} 55% 48%)`,
    shown: true,
  }));
  document.title = `${runs.map((run) => run.name).join(", ")} · nemo-rl report`;
  byId("runs").append(...view.runs.map(runSwitch));
  byId("notices").append(...runs.flatMap((run) => run.notices.map((text) => make("li", `${run.name}: ${text}`))));
  byId("first-step").onchange = byId("last-step").onchange = () =>
    chooseSteps(byId("first-step").valueAsNumber, byId("last-step").valueAsNumber);
  byId("all-steps").onclick = () => chooseSteps();
  onresize = () => {
    drawCurves();
    drawTimings();
  };
  setUpCurves();
  setUpSamples();
  setUpGroups(groups);
  byId("loading").remove();
  chooseSteps();
}

main();
