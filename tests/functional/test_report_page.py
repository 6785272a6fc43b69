"""These tests open the page of `nemo-rl report` in headless Chromium, and use it as a reader would.

Each one also fails if the page makes a request, opens a dialog or logs an error.
"""

import math
import shlex

import pytest
from playwright.sync_api import expect

from fixtures.browser import chromium, open_report
from nemo_rl.cli import main
from nemo_rl.tracking.token_log import load_token_logs
from tests.functional.outputs import samples
from tests.logs import sample, write_run

MARKUP = '</script><img src="x.png" onerror="alert(1)"><!-- &lt; $style'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(browser, tmp_path):
    """This runs the command with the given arguments, and returns its page, open in the browser."""
    path = tmp_path / "report.html"
    page = browser.new_page(viewport={"width": 1300, "height": 2000})
    requests, faults = set(), []
    page.on("request", lambda request: requests.add(request.url))
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

    def write_and_open(*words):
        assert main(["report", *map(str, words), "--output", str(path)]) == 0
        open_report(page, path)
        return page

    yield write_and_open
    page.close()
    assert faults == [] and requests == {path.as_uri()}


def backgrounds(tokens):
    return tokens.evaluate_all("tokens => tokens.map(token => token.style.background)")


def test_a_real_run_shows_each_turn_as_it_was_logged(report, finished_async):
    page = report(finished_async.folder / "logs")
    page.fill("#step", "2")
    page.select_option("#source", "twice")
    step = samples(finished_async.folder, 2)
    first = next(logged for logged in step if logged["turns"] == 2)
    group = [logged for logged in step if logged["group"] == first["group"]]
    group.sort(key=lambda logged: -logged["advantage"])
    expect(page.locator("#group-title")).to_have_text(f"Step 2, group {first['group']}")
    expect(page.locator(".turn:has(.token)")).to_have_count(2 * len(group))
    # A tiny model also samples ids that its tokenizer lacks. They have no text of their own.
    logs = load_token_logs(finished_async.folder / "logs/exp_001/train_tokens_step2.npz")
    lengths = [length for it in group for length in logs[step.index(it)].text_lengths if length]
    assert [len(text) for text in page.locator(".token").all_text_contents() if text] == lengths
    turns = [turn["text"] for logged in group for turn in logged["transcript"]]
    assert page.locator(".turn").all_text_contents() == turns
    assert page.text_content(".prompt details pre") == first["rendered_prompt"]
    expect(page.locator(".timing")).to_contain_text("Training")


def test_runs_are_overlaid_and_a_chart_leads_to_a_steps_samples(report, tmp_path):
    write_run(tmp_path / "logs/exp_001", range(1, 10), grpo={"seed": 1})
    write_run(tmp_path / "logs/exp_002", range(1, 6), grpo={"seed": 2})
    page = report(tmp_path / "logs")
    chart = page.locator("[data-metric='train/reward']")
    expect(chart.locator("circle")).to_have_count(14)
    expect(page.locator("#configs > .config td")).to_have_text(["grpo.seed", "1", "2"])

    def point_at(step):
        chart.locator("circle").nth(step - 1).hover(force=True)

    point_at(3)
    expect(page.locator("#tooltip")).to_have_text("Step 3exp_0010.3exp_0020.3")
    page.mouse.down()
    point_at(7)
    page.mouse.up()
    expect(chart.locator("circle")).to_have_count(8)
    expect(page.locator("#count")).to_have_text("32 groups")
    page.uncheck("text=exp_002")
    expect(chart.locator("circle")).to_have_count(5)
    chart.locator("circle").nth(1).click(force=True)
    expect(page.locator("#group-title")).to_have_text("Step 4, group 0")
    expect(page.locator("#count")).to_have_text("4 groups")


def test_a_short_run_is_smoothed_like_the_long_run_beside_it(report, tmp_path):
    write_run(tmp_path / "logs/exp_001", range(1, 11), None)
    write_run(tmp_path / "logs/exp_002", range(1, 31), None)
    lines = report(tmp_path / "logs").locator("[data-metric='train/reward'] path[stroke]")
    expect(lines).to_have_count(4)
    _, short, _, long = lines.evaluate_all("lines => lines.map(line => line.getAttribute('d'))")
    assert long.startswith(short), "equal rewards must give the same curve"


def test_groups_are_filtered_by_step_source_and_reward(report, tmp_path):
    page = report(write_run(tmp_path / "run", [1, 2, 3]))
    listed = page.locator(".group .preview")
    expect(listed).to_have_count(12)
    page.fill("#step", "2")
    page.fill("#lowest", "0.25")
    page.fill("#highest", "0.5")
    expect(listed).to_have_text(["question 1", "question 2"])
    page.select_option("#source", "words")
    expect(listed).to_have_text(["question 2"])
    expect(page.locator("#group-title")).to_have_text("Step 2, group 2")
    page.select_option("#statistic", "best")
    expect(page.locator("#group")).to_have_text("No group matches.")


def test_tokens_are_colored_by_logprob_and_by_gap(report, tmp_path):
    tokens = ("sure", "", "😀", " odd", " bad")
    gaps = [0, 0.25, 0.25, -1, math.nan]
    only = sample(0, 1, tokens, logprobs=[0, -1, -1, -5, -1], gaps=gaps)
    page = report(write_run(tmp_path / "run", [1], lambda _: [only]))
    shown = page.locator(".token")
    expect(shown).to_have_text(["sure", "😀", " odd", " bad"])
    assert backgrounds(shown) == ["", *(f"rgba(240, 130, 20, {it})" for it in (0.3, 0.75, 0.15))]
    page.select_option("#coloring", "gap")
    expect(page.locator(".token.not-finite")).to_have_text(" bad")
    assert backgrounds(shown) == ["", "rgba(45, 120, 240, 0.35)", "rgba(230, 55, 55, 0.7)", ""]
    shown.nth(2).hover()
    expect(page.locator("#tooltip")).to_contain_text("generator-5.000p = 0.00674trainer-6.000")


def test_a_sample_that_the_loss_left_out_says_so(report, tmp_path):
    group = [sample(0, 1, advantage=1, excluded=False), sample(0, 0, advantage=-1, excluded=True)]
    page = report(write_run(tmp_path / "run", [1], lambda _: group))
    expect(page.locator(".sample", has_text="left out of the loss")).to_contain_text("advantage -1")


def test_text_from_the_logs_stays_text(report, tmp_path):
    fields = dict.fromkeys(("prompt", "rendered_prompt", "answer", "row", "reward_error"), MARKUP)
    marked = sample(0, 1, (MARKUP[:5], MARKUP[5:]), MARKUP, rewards={MARKUP: 1}, **fields)
    hidden = sample(0, 0, "a secret")
    hidden["transcript"][0]["text"] = "a <hidden>"  # Its tokens' lengths no longer fit.
    run = tmp_path / "<img src=x>"
    write_run(run, [1], lambda _: [marked, hidden], lambda _: {MARKUP: 1}, note=MARKUP)
    page = report(run)
    page.fill("#metric-search", "onerror")
    expect(page.locator("#main-charts strong")).to_have_text(MARKUP)
    expect(page.locator(".token")).to_have_count(2)
    assert page.locator(".turn").all_text_contents() == [MARKUP, "a <hidden>"]
    assert page.text_content(".question") == MARKUP and page.locator("img").count() == 0


def test_a_group_whose_text_did_not_fit_gives_the_command_that_gets_it(report, tmp_path):
    page = report(write_run(tmp_path / "my run", range(1, 9)), "--text-mb", 0.0001)
    expect(page.locator("#coverage")).to_contain_text("all 32 groups, but this page holds the text")
    page.fill("#step", "5")
    expect(page.locator("#count")).to_have_text("4 groups, 0 with text")
    command = shlex.split(page.text_content(".command"))
    page.click("text=Go to step 8")
    expect(page.locator("#count")).to_have_text("4 groups, 1 with text")
    page = report(*command[2:], "--text-mb", 0.0001)
    page.fill("#step", "5")
    expect(page.locator("#count")).to_have_text("4 groups")
    expect(page.locator(".question")).to_have_text("question 0")


def test_a_run_without_samples_shows_its_nan_and_counts_no_second_twice(report, tmp_path):
    seconds = {
        "timing/train/total_step_time": 10,
        "timing/train/generation": 9,
        "timing/train/exposed_generation": 2,
        "timing/train/policy_training": 7,
        "timing/train/reward_calculation": 5,
    }

    def metrics(step):
        saving = {"timing/train/checkpointing": 30} if step == 3 else {}
        return seconds | saving | {"train/loss": math.nan if step == 2 else 1.0}

    page = report(write_run(tmp_path / "run", [1, 2, 3], None, metrics))
    expect(page.locator("#samples")).to_be_hidden()
    expect(page.locator("[data-metric='train/loss'] .not-finite")).to_have_count(1)
    assert page.locator(".timing tr").all_inner_texts() == [
        "\tWaiting for generation\t2 s\t10%",
        "\tTraining\t7 s\t35%",
        "\tRewards\t1 s\t5%",
        "\tCheckpoints\t10 s\t50%",
    ]


def test_samples_of_version_0_1_are_shown_without_color(report, tmp_path):
    old = {"prompt": "p", "response": "the reply", "answer": "1", "environment": "math"}
    old |= {"reward": 1.0, "reward_error": None, "response_tokens": 2, "turns": 1}
    page = report(write_run(tmp_path / "run", [1], lambda _: [old]))
    expect(page.locator(".turn")).to_have_text("the reply")
    expect(page.locator("#scale")).to_have_text("No log-probabilities were logged.")
