// This filters, sorts and lists the groups of all runs.

const GROUPS_AT_ONCE = 50;
const MOST_MARKS = 32; // A group with more samples has marks for evenly spaced ones.

const TRAITS = {
  any: () => true,
  mixed: (group) => group.best > group.worst,
  equal: (group) => group.best === group.worst,
  truncated: (group) => group.truncated > 0,
  failed: (group) => group.errors > 0,
};
/** Groups with a lower key come first, and those whose key is NaN come last. */
const ORDERS = {
  latest: (group) => -group.step,
  earliest: (group) => group.step,
  highest: (group) => -group.mean,
  lowest: (group) => group.mean,
  longest: (group) => -group.length,
  gap: (group) => -(group.gap ?? NaN),
};

let allGroups = [];
let listedGroups = [];
let rewardRange;

function matchingGroups() {
  const [kind, source, statistic] = ["kind", "source", "statistic"].map((id) => byId(id).value);
  // An empty field gives NaN.
  const [step, lowest, highest] = ["step", "lowest", "highest"].map((id) => byId(id).valueAsNumber);
  const hasTrait = TRAITS[byId("trait").value];
  const query = byId("search").value.trim().toLowerCase();
  return allGroups.filter(
    (group) =>
      view.runs[group.run].shown &&
      (Number.isNaN(step) ? inRange(group.step) : group.step === step) &&
      (!kind || group.kind === kind) &&
      (!source || group.source === source) &&
      (Number.isNaN(lowest) || group[statistic] >= lowest) &&
      (Number.isNaN(highest) || group[statistic] <= highest) &&
      hasTrait(group) &&
      (!query || `${group.row}\n${group.preview ?? ""}`.toLowerCase().includes(query)),
  );
}

/** Return a row of marks, one for each sample, whose depth of color shows its reward. */
function rewardMarks({ rewards }) {
  const [low, high] = rewardRange;
  const every = Math.ceil(rewards.length / MOST_MARKS);
  const marks = rewards
    .toSorted((a, b) => (b ?? low) - (a ?? low))
    .filter((_, index) => index % every === 0)
    .map((reward) => {
      if (reward == null) return make("i.unscored");
      const percent = high > low ? (100 * (reward - low)) / (high - low) : 50;
      return styled(make("i"), { background: `color-mix(in srgb, var(--good) ${percent}%, var(--line))` });
    });
  return make("span.marks", ...marks);
}

function groupElement(group) {
  const run = view.runs[group.run];
  const facts = [
    group.kind === "val" && "validation",
    group.source,
    `${Math.round(group.length)} tokens`,
    byId("order").value === "gap" && group.gap != null && `gap ${formatted(group.gap, 2)}`,
    group.truncated && `${group.truncated} truncated`,
    group.errors && counted(group.errors, "error"),
  ];
  const element = make(
    group.text === undefined ? "button.group.no-text" : "button.group",
    make("span.heading", make("span", swatch(run.color), `Step ${group.step}`), rewardMarks(group), make("b", formatted(group.mean, 3))),
    make("span.preview", group.preview ?? `${group.row || `Group ${group.number}`} (text not in this page)`),
    make("span.hint", facts.filter(Boolean).join(" · ")),
  );
  element.onclick = () => {
    byId("groups").querySelector(".open")?.classList.remove("open");
    element.classList.add("open");
    byId("group").scrollTop = 0;
    showGroup(group);
  };
  return element;
}

function listMoreGroups() {
  const start = byId("groups").childElementCount;
  byId("groups").append(...listedGroups.slice(start, start + GROUPS_AT_ONCE).map(groupElement));
}

function listGroups() {
  const matching = matchingGroups();
  const withText = matching.filter((group) => group.text !== undefined);
  // If no match has its text, the others are listed anyway: each one says how to get it.
  const chosen = byId("only-text").checked && withText.length ? withText : matching;
  const keyOf = ORDERS[byId("order").value];
  const key = (group) => (Number.isNaN(keyOf(group)) ? Number.MAX_VALUE : keyOf(group));
  listedGroups = chosen.sort((a, b) => key(a) - key(b));
  const part = withText.length < matching.length ? `, ${withText.length.toLocaleString("en")} with text` : "";
  byId("count").textContent = counted(matching.length, "group") + part;
  byId("groups").replaceChildren();
  byId("groups").scrollTop = 0;
  listMoreGroups();
  if (listedGroups.length) byId("groups").firstChild.click();
  else showGroup(undefined);
}

/** Show the samples of one step, as after a click on a chart. */
function showStep(step) {
  if (!allGroups.length) return;
  byId("step").value = step;
  listGroups();
  byId("samples").scrollIntoView({ behavior: "smooth" });
}

function moveWithArrows(event) {
  const sibling = { ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[event.key];
  const next = sibling && byId("groups").querySelector(".open")?.[sibling];
  if (!next) return;
  event.preventDefault();
  next.focus();
  next.click();
}

function describeCoverage() {
  const held = allGroups.filter((group) => group.text !== undefined).length;
  byId("coverage").hidden = held === allGroups.length;
  byId("coverage").firstElementChild.append(
    `The filters cover all ${counted(allGroups.length, "group")}, but this page holds the text of only ` +
      `${held.toLocaleString("en")}: the first groups of each source, spread evenly over the steps. For all of step N, add `,
    make("code", "--steps N"),
    " to the command.",
  );
}

function setUpGroups(groups) {
  allGroups = groups;
  byId("samples").hidden = document.querySelector("a[href='#samples']").hidden = !groups.length;
  rewardRange = [Infinity, -Infinity];
  for (const group of groups) {
    const rewards = group.rewards.filter((reward) => reward != null);
    group.best = rewards.length ? Math.max(...rewards) : NaN;
    group.worst = rewards.length ? Math.min(...rewards) : NaN;
    // Rounding lets a filter from 0.1 to 0.1 find three rewards of 0.1.
    group.mean = Number((sum(rewards) / rewards.length).toPrecision(12));
    if (rewards.length) rewardRange = [Math.min(rewardRange[0], group.worst), Math.max(rewardRange[1], group.best)];
  }
  const sources = [...new Set(groups.map((group) => group.source))].sort();
  byId("source").append(...sources.map((source) => new Option(source, source)));
  describeCoverage();
  const filters = ["step", "kind", "source", "statistic", "lowest", "highest", "trait", "search", "order", "only-text"];
  for (const id of filters) byId(id).oninput = listGroups;
  const list = byId("groups");
  list.onkeydown = moveWithArrows;
  list.onscroll = () => {
    if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) listMoreGroups();
  };
}
