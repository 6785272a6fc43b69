// This shows the open group: its prompt, and each sample with its rewards and colored tokens.

const MOST_SURPRISE = 5; // A log-probability this far below 0 has the deepest color.
const SMALLEST_GAP_SCALE = 0.1; // Gaps from rounding stay pale, even if the group has no others.
const SHORT_PROMPT = 300; // A rendered prompt with no more characters starts out open.

const LOGPROB_COLOR = (strength) => `rgb(240 130 20 / ${0.75 * strength})`;
const GAP_COLOR = (strength) => `rgb(${strength < 0 ? "230 55 55" : "45 120 240"} / ${0.7 * Math.abs(strength)})`;

/** Each token's element maps to its numbers, for the tooltip. */
const tokenFacts = new WeakMap();
/** A sample's tokens get their elements when it scrolls into view. Until then it is plain text. */
let sampleObserver;
let openGroup;

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const fact = (name, value, kind = "plain") => make(`span.fact.${kind}`, `${name} `, make("b", value));

/** Add up a range of whole thousandths. The result is NaN if any of them was not finite. */
const summedRange = (values, start, stop) => values && sum(values.slice(start, stop).map((value) => value ?? NaN)) / 1000;

/**
 * Split a turn's text into its tokens, the first of which has the index `first` in the sample.
 * A token with no text of its own, such as a part of a character, is joined to the next. The result
 * is null if the lengths do not fit the text, which happens when a secret has been hidden in it.
 */
function splitTokens(sample, turn, first) {
  const lengths = sample.text_lengths.slice(first, first + turn.tokens);
  const characters = [...turn.text]; // Python counts code points, and a string's indices do not.
  if (sum(lengths) !== characters.length) return null;
  const tokens = [];
  let offset = 0;
  let start = first;
  lengths.forEach((length, index) => {
    if (!length && index < lengths.length - 1) return;
    const stop = first + index + 1;
    const text = characters.slice(offset, offset + length).join("");
    const [logprob, gap] = [sample.logprobs, sample.gaps].map((values) => summedRange(values, start, stop));
    tokens.push({ text, count: stop - start, logprob, gap });
    offset += length;
    start = stop;
  });
  return tokens;
}

function tokenElement(token, coloring, gapScale) {
  // A line break has no width to color, so it gets a mark.
  const element = make(token.text.startsWith("\n") ? "span.token.break" : "span.token", token.text);
  tokenFacts.set(element, token);
  const value = token[coloring];
  if (Number.isNaN(value)) element.classList.add("not-finite");
  else if (value && coloring === "gap") element.style.background = GAP_COLOR(Math.max(-1, Math.min(value / gapScale, 1)));
  else if (value) element.style.background = LOGPROB_COLOR(Math.min(-value / MOST_SURPRISE, 1));
  return element;
}

/** Replace the text of the sample's own turns, in `elements`, with colored tokens. */
function colorTokens(sample, elements, coloring, gapScale) {
  let first = 0;
  sample.transcript.forEach((turn, index) => {
    if (turn.role !== "assistant") return;
    const tokens = splitTokens(sample, turn, first);
    first += turn.tokens;
    if (!tokens) return;
    const fragment = new DocumentFragment();
    for (const token of tokens) fragment.append(tokenElement(token, coloring, gapScale));
    elements[index].replaceChildren(fragment);
  });
}

function showToken(event) {
  const token = tokenFacts.get(event.target);
  if (!token) return hideTooltip();
  const { text, count, logprob, gap } = token;
  const line = (name, value) => [name, value.toFixed(3), `p = ${formatted(Math.exp(value), 3)}`];
  const lines = [line("generator", logprob)];
  if (gap !== undefined) lines.push(line("trainer", logprob + gap), ["gap", gap.toFixed(3), ""]);
  showTooltip(event, JSON.stringify(text) + (count > 1 ? ` (${count} tokens)` : ""), lines);
}

function sampleFacts(sample) {
  const { reward, shaped_reward: shaped, advantage } = sample;
  const numbers = Object.entries({ ...sample.rewards, ...sample.reward_metrics });
  const turnRewards = (sample.transcript ?? []).filter((turn) => "reward" in turn).map((turn) => turn.reward);
  const sign = advantage > 0 ? "good" : advantage < 0 ? "bad" : "plain";
  return [
    fact("reward", sample.unscored ? "none" : formatted(reward), "strong"),
    ...numbers.map(([name, value]) => fact(name, value == null ? "n/a" : formatted(value))),
    shaped != null && Math.abs(shaped - reward) > 1e-6 && fact("shaped", formatted(shaped)),
    advantage !== undefined && fact("advantage", (advantage > 0 ? "+" : "") + formatted(advantage, 3), sign),
    fact("tokens", `${sample.response_tokens}`),
    sample.turns > 1 && fact("turns", `${sample.turns}`),
    turnRewards.length > 1 && fact("reward by turn", turnRewards.map((value) => formatted(value)).join(", ")),
    sample.age > 0 && fact("age", `${sample.age}`),
    sample.truncated === true && make("span.fact.warning", "truncated"),
    sample.excluded === true && make("span.fact.warning", "left out of the loss"),
  ];
}

const folded = (title, content) => make("details", make("summary", title), content);

function turnElement({ role, text, after_reply: parent }) {
  const element = make(role === "assistant" ? "pre.turn" : "pre.turn.observation", text);
  if (role !== "branch") return element;
  return folded(parent ? `A branch after reply ${parent}` : "A branch with a new context", element);
}

function sampleElement(sample) {
  const turns = sample.transcript ?? [{ role: "assistant", text: sample.response }];
  const texts = turns.map(turnElement);
  if (sample.rendered_prompt != null) texts.unshift(folded("This sample's own prompt", make("pre", sample.rendered_prompt)));
  const notes = Object.entries(sample.reward_notes ?? {}).map(([name, text]) => make("p.note", `${name}: ${text}`));
  const error = sample.reward_error ? make("p.note.error", `The reward failed: ${sample.reward_error}`) : null;
  return make("article.sample", make("div.facts", ...sampleFacts(sample)), ...texts, ...notes, error);
}

function promptElement({ prompt, rendered_prompt: rendered, answer, environment }, { source, row }) {
  const facts = [
    answer != null && fact("answer", asText(answer), "strong"),
    fact("source", source),
    row !== "" && fact("row", row),
    environment != null && environment !== source && fact("environment", environment),
  ];
  const details = rendered != null && folded("As the model saw it", make("pre", rendered));
  if (details) details.open = rendered.length <= SHORT_PROMPT;
  return make("div.prompt", make("pre.question", prompt), make("div.facts", ...facts), details);
}

/** Return the legend of the colors, or the reason why the samples have none. */
function scaleElements(samples, coloring, gapScale) {
  if (coloring === "none") return [];
  if (!samples.some((sample) => sample.logprobs)) return ["No log-probabilities were logged."];
  if (coloring === "gap" && !samples.some((sample) => sample.gaps)) return ["The trainer does not see validation samples."];
  const ramp = (...colors) => styled(make("i.ramp"), { background: `linear-gradient(to right, ${colors})` });
  if (coloring === "logprob") return [`−${MOST_SURPRISE}`, ramp(LOGPROB_COLOR(1), LOGPROB_COLOR(0)), "0"];
  return [`−${formatted(gapScale, 2)}`, ramp(...[-1, 0, 1].map(GAP_COLOR)), `+${formatted(gapScale, 2)}`];
}

function missingText(group) {
  const other = nearest(allGroups.filter(({ run, text }) => run === group.run && text !== undefined), group.step);
  const button = other && other.step !== group.step && make("button.plain", `Go to step ${other.step}, the nearest with text`);
  if (button) button.onclick = () => showStep(other.step);
  return [
    make("p", "This page does not hold the text of this group. This command writes one with all of its step:"),
    make("pre.command", `${view.runs[group.run].command} --steps ${group.step} --output step${group.step}.html`),
    make("div.facts", fact("source", group.source), group.row !== "" && fact("row", group.row)),
    make("div.facts", fact("rewards", group.rewards.map((reward) => formatted(reward)).join(", "))),
    button,
  ];
}

/** Show `group` in the reader, or empty the reader if `group` is undefined. */
async function showGroup(group) {
  openGroup = group;
  const hasText = group?.text !== undefined;
  const lines = hasText && byId(`text-${group.run}-${group.kind}-${group.step}`).textContent.split("\n");
  const details = hasText && (await unpack(lines[group.text]));
  if (openGroup !== group) return; // The reader has moved on.
  sampleObserver?.disconnect();
  const kind = group?.kind === "val" ? "validation " : "";
  byId("group-title").textContent = group ? `Step ${group.step}, ${kind}group ${group.number}` : "";
  if (!details) {
    byId("scale").replaceChildren();
    byId("group").replaceChildren(make("div.prompt", ...(group ? missingText(group) : ["No group matches."])));
    return;
  }

  const coloring = byId("coloring").value;
  const gapScale = Math.max(group.gap ?? 0, SMALLEST_GAP_SCALE);
  const bestFirst = details.samples.toSorted((a, b) => (b.advantage ?? b.reward) - (a.advantage ?? a.reward));
  const samples = new Map(bestFirst.map((sample) => [sampleElement(sample), sample]));
  byId("scale").replaceChildren(...scaleElements(bestFirst, coloring, gapScale));
  byId("group").replaceChildren(promptElement(details, group), ...samples.keys());
  sampleObserver = new IntersectionObserver(
    (entries, observer) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        observer.unobserve(target);
        colorTokens(samples.get(target), target.querySelectorAll(".turn"), coloring, gapScale);
      }
    },
    { root: byId("group"), rootMargin: "600px" },
  );
  for (const [element, sample] of samples) {
    if (sample.text_lengths && sample.transcript) sampleObserver.observe(element);
  }
}

function setUpSamples() {
  byId("coloring").onchange = () => showGroup(openGroup);
  byId("group").onpointermove = showToken;
  byId("group").onpointerleave = hideTooltip;
}
