"""`nemo-rl eval` scores a model, and perhaps a baseline, on all of a config's validation rows."""

import gc
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nemo_rl.cluster.actors import ActorFailed, watching_actors
from nemo_rl.cluster.placement import choose_device_type, open_cluster
from nemo_rl.cluster.progress import wait_for_start
from nemo_rl.cluster.shared_fs import check_shared
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.environments.group import Environments
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.evaluation.identity import identify
from nemo_rl.evaluation.inputs import Candidate, read_candidates
from nemo_rl.evaluation.progress import Progress
from nemo_rl.evaluation.results import ValidationSet, build_results, validation_sets
from nemo_rl.evaluation.sample_file import SampleFile, replacing
from nemo_rl.evaluation.sampling import Record, evaluation_plans, sample_groups
from nemo_rl.evaluation.scores import Grade
from nemo_rl.evaluation.table import describe
from nemo_rl.files import make_folder
from nemo_rl.generation.generator import Generator
from nemo_rl.redaction import without_known_secrets
from nemo_rl.rollouts.collector import VALIDATION, Collector
from nemo_rl.rollouts.types import Rollout
from nemo_rl.run.experiment import hash_of
from nemo_rl.run.generation import log_backend, with_allocation

log = logging.getLogger(__name__)

_SAMPLE_FILES = ("samples.jsonl", "baseline_samples.jsonl")
# If the reward has failed on this many samples and on no other, it is not worth sampling more.
_HOPELESS_FAILURES = 256


def run_eval(config: EvalRun) -> None:
    """Draw the samples that are not on disk yet, write results.json, and print the scores."""
    with StopRequest().listening():
        plans = evaluation_plans(config)
        candidates = read_candidates(config, choose_device_type(config.cluster))
        sets = validation_sets(candidates[0], plans)
        identities = [identify(candidate, plans) for candidate in candidates]
        with _locked_folder(config, identities) as folder:
            files = [
                SampleFile(folder / name, identity)
                for name, identity in zip(_SAMPLE_FILES, identities, strict=False)
            ]
            log.info("Saving to %s", folder)
            grades = [
                _grade(candidate, sets, file)
                for candidate, file in zip(candidates, files, strict=True)
            ]
            scores = build_results(config, sets, grades)
            with replacing(folder / "results.json") as stream:
                print(json.dumps(without_known_secrets(scores), indent=2), file=stream)
    print(f"\n{describe(scores)}\n\nResults: {folder / 'results.json'}")


@contextmanager
def _locked_folder(config: EvalRun, identities: Sequence[Mapping[str, str]]) -> Iterator[Path]:
    """Create the folder for the results, and keep other evaluations out of it."""
    default = Path(
        "results/eval", f"{Path(config.policy.model_name).name}-{hash_of(identities)[:8]}"
    )
    folder = make_folder(config.eval.save_path or default, "eval.save_path")
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another run is using {folder}; set eval.save_path to another") from None
    with lock:
        yield folder


def _grade(
    candidate: Candidate, sets: Sequence[ValidationSet], file: SampleFile
) -> dict[int, list[Grade]]:
    """Return the grades of each row that fits the model, sampling those that `file` lacks."""
    config = candidate.config
    name = config.policy.model_name
    plans = {subject.name: subject.plan for subject in sets}
    graders = {subject.name: subject.grader for subject in sets}
    grades: dict[int, list[Grade]] = {}

    def keep(records: Sequence[Record]) -> None:
        grader = graders[records[0]["source"]]
        grades[records[0]["group"]] = [grader.grade(record) for record in records]

    for saved in file.resume(plans):
        keep(saved)
    prompts = {number: prompt for number, prompt in enumerate(candidate.prompts) if prompt}
    missing = {number: prompt for number, prompt in prompts.items() if number not in grades}
    if grades:
        log.info("Resuming %s: %d of %d rows are in %s", name, len(grades), len(prompts), file.path)
    if not missing:
        return grades

    file.path.with_name("results.json").unlink(missing_ok=True)  # It is about other samples.
    env_names = {prompt.env_name for prompt in missing.values()}
    samples = sum(plans[prompt.source].samples for prompt in missing.values())
    with _collector(candidate, env_names, samples) as collector:
        progress = Progress(name, len(grades), len(prompts))
        has_worked = bool(grades)

        def save(_: list[Rollout], records: list[Record]) -> None:
            nonlocal has_worked
            file.append(records)
            keep(records)
            errors = [record for record in records if record["reward_error"]]
            progress.advance(len(errors))
            has_worked = has_worked or len(errors) < len(records)
            if not has_worked:
                failures = sum(map(len, grades.values()))
                if failures >= _HOPELESS_FAILURES or len(grades) == len(prompts):
                    raise RunStopped(
                        f"the reward failed on all {failures} samples so far; the last: "
                        f"{errors[-1]['reward_error']} ({errors[-1]['row']})"
                    )

        batch_size = config.rollout_sizes.prompts_per_draw
        sample_groups(collector, missing, plans, (config.eval.seed, VALIDATION), batch_size, save)
    return grades


@contextmanager
def _collector(candidate: Candidate, env_names: set[str], samples: int) -> Iterator[Collector]:
    """Open a cluster with the environments and the candidate's engines, and no trainer."""
    config, engine = candidate.config, candidate.engine
    longest = config.policy.max_total_sequence_length
    per_turn = config.policy.generation.max_new_tokens or longest
    tokens = samples * min(per_turn * config.most_turns, longest)
    gc.collect()  # This frees an earlier model. Ray also reuses the ids of its objects.
    try:
        with (
            open_cluster(config.cluster, engine.device_type) as cluster,
            watching_actors(config.cluster.hang_timeout_seconds),
        ):
            check_shared(cluster, engine.base_model.folder, candidate.chat.folder, None)
            engine = with_allocation(engine, config, None, cluster, tokens)
            environments = Environments(cluster, config.env, env_names)
            generator = Generator(cluster, engine, config.generation_devices)
            environments.wait_until_ready(candidate.rows.sources)
            log_backend(engine)
            wait_for_start(generator.start())
            generator.load_without_a_trainer()
            yield Collector(generator, environments, candidate.chat, config)
    except ActorFailed as error:
        raise RunStopped(f"{error}\nRun the same command to go on from here.") from None
