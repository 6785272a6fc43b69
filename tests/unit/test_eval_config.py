"""`nemo-rl eval` reads training configs and NeMo RL's eval.yaml, and names and samples each set."""

import pytest
import yaml

from nemo_rl.cli import main
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import QUICK_START, load_config, to_yaml
from nemo_rl.errors import UserError
from nemo_rl.evaluation.sampling import evaluation_plans, validation_plans
from nemo_rl.files import BUNDLED
from nemo_rl.sampling import Sampling

IN_NEMO_RLS_LAYOUT = """
eval: {metric: pass@k, num_tests_per_prompt: 1, seed: 42, k_value: 1, save_path: null}
generation:
  backend: vllm
  max_new_tokens: ${generation.vllm_cfg.max_model_len}
  temperature: 0.0
  top_p: 1.0
  top_k: -1
  val_temperature: ${.temperature}
  val_top_p: ${.top_p}
  val_top_k: ${.top_k}
  num_prompts_per_step: -1
  model_name: Qwen/Qwen2.5-Math-1.5B-Instruct
  stop_token_ids: null
  stop_strings: null
  vllm_cfg: {async_engine: false, precision: bfloat16, tensor_parallel_size: 1,
    pipeline_parallel_size: 1, expert_parallel_size: 1, gpu_memory_utilization: 0.9,
    max_model_len: 2048, enforce_eager: false}
  colocated: {enabled: true, resources: {gpus_per_node: null, num_nodes: null}}
tokenizer: {name: "${generation.model_name}", chat_template: default, chat_template_kwargs: null}
data: {max_input_seq_length: "${generation.vllm_cfg.max_model_len}", prompt_file: null,
  system_prompt_file: null, dataset_name: AIME2024, processor: math_hf_data_processor, repeat: 1}
env: {math: {num_workers: 8}}
cluster: {gpus_per_node: 1, num_nodes: 1}
"""


@pytest.fixture
def eval_yaml(tmp_path):
    (tmp_path / "eval.yaml").write_text(IN_NEMO_RLS_LAYOUT)
    return tmp_path / "eval.yaml"


def for_eval(*overrides, path=QUICK_START):
    return load_config(path, overrides, EvalRun)


def test_nemo_rls_eval_yaml_keeps_its_meaning(eval_yaml):
    config = for_eval(path=eval_yaml)
    policy = config.policy
    assert (policy.model_name, policy.precision) == ("Qwen/Qwen2.5-Math-1.5B-Instruct", "bfloat16")
    assert policy.max_total_sequence_length == policy.generation.max_new_tokens == 2048
    assert policy.generation.vllm_cfg.gpu_memory_utilization == 0.9
    assert evaluation_plans(config) == {"AIME2024": (1, Sampling(0))}


def test_it_takes_overrides_in_either_layout(eval_yaml):
    config = for_eval(
        "generation={temperature: 0.6, top_p: 0.95}",
        "data={dataset_name: math500, repeat: 2}",
        "eval={num_tests_per_prompt: 4, k_value: 8}",
        "policy.model_name=mine",
        path=eval_yaml,
    )
    assert evaluation_plans(config) == {"MATH-500": (8, Sampling(0.6, 0.95))}
    assert (config.policy.model_name, config.policy.tokenizer.name) == ("mine", None)


def test_its_errors_name_the_file(eval_yaml):
    eval_yaml.write_text(IN_NEMO_RLS_LAYOUT.replace("top_k: -1", "top_k: -1\n  top_q: 1"))
    with pytest.raises(UserError, match=r"generation.top_q in \S+eval.yaml"):
        for_eval(path=eval_yaml)


def test_it_can_be_printed_and_cannot_be_planned(eval_yaml, capsys):
    assert main(["config", "--config", str(eval_yaml)]) == 0
    printed = eval_yaml.with_name("printed.yaml")
    printed.write_text(capsys.readouterr().out)
    assert to_yaml(for_eval(path=printed)) == to_yaml(for_eval(path=eval_yaml))
    assert main(["plan", "--config", str(eval_yaml)]) == 2
    assert "has no data.train" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", sorted(BUNDLED.glob("configs/recipes/llm/[gs]*.yaml")), ids=str)
def test_a_recipe_for_many_gpus_can_be_evaluated_on_one(recipe):
    one = "cluster={num_nodes: 1, gpus_per_node: 1}"
    narrow = "policy.generation.vllm_cfg={tensor_parallel_size: 1, expert_parallel_size: 1}"
    config = for_eval(one, narrow, "data.validation.dataset_name=AIME2025", path=recipe)
    assert len(config.generation_devices) == 1


def test_devices_that_only_trained_generate_too():
    apart = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
    fp8 = "policy.generation.vllm_cfg.precision=fp8"
    config = for_eval(apart, fp8, "cluster.gpus_per_node=4", "grpo.async_grpo.enabled=true")
    assert len(config.generation_devices) == 4 and not config.interleaves


@pytest.mark.parametrize(
    ("overrides", "samples", "sampling"),
    [
        ((), 1, Sampling(0, 0.9)),  # The quick start validates greedily.
        (("eval.num_tests_per_prompt=4",), 4, Sampling(0.8, 0.9)),
        (("data.validation.repeat=3",), 3, Sampling(0.8, 0.9)),
        (
            ("grpo.val_num_generations_per_prompt=2", "data.validation.repeat=3"),
            6,
            Sampling(0.8, 0.9),
        ),
        (
            ("eval.num_tests_per_prompt=4", "policy.generation.val_temperature=0.3"),
            4,
            Sampling(0.8, 0.9),
        ),
        (("eval={num_tests_per_prompt: 4, temperature: 0.6, top_k: 5}",), 4, Sampling(0.6, 0.9, 5)),
        (("eval={temperature: 0.6, top_p: 1, top_k: -1}",), 1, Sampling(0.6)),
    ],
)
def test_several_samples_are_drawn_as_in_training_unless_eval_says_otherwise(
    overrides, samples, sampling
):
    config = for_eval("policy.generation={temperature: 0.8, top_p: 0.9}", *overrides)
    assert evaluation_plans(config) == {"larger_number": (samples, sampling)}


@pytest.mark.parametrize(
    ("keys", "temperature"),
    [
        ("val_temperature: 0", 1),
        ("val_temperature: 0.5", 0.5),
        ("val_temperature: 0.5, val_top_k: 1", 1),
    ],
)
def test_validation_never_draws_several_greedy_samples(keys, temperature):
    overrides = [f"policy.generation={{{keys}}}", "grpo.val_num_generations_per_prompt=4"]
    config = load_config(QUICK_START, overrides, GRPORun)
    assert validation_plans(config) == {"larger_number": (4, Sampling(temperature))}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval={num_tests_per_prompt: 4, temperature: 0}", "is greedy"),
        ("eval={num_tests_per_prompt: 4, top_k: 1}", "is greedy"),
        ("eval={num_tests_per_prompt: 4, k_value: 5}", "more than the 4 sample"),
        ("eval.metric=pass@4", "'pass@k', 'cons@k' or 'mean_reward'"),
        ("eval.correct_reward=right", "eval.correct_reward=right is not among"),
        ("data.validation=null", "no validation rows to score"),
        ("data.default.repeat=2", "reaches the training source"),
        ("grpo.max_rollout_turn=2", "unknown key grpo.max_rollout_turn"),
        ("data.validation=[{name: a, data_path: b}, {name: a, data_path: c}]", "2 sources have"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        evaluation_plans(for_eval(override))


def test_every_set_has_a_name_of_its_own_which_a_saved_config_keeps(tmp_path):
    paths = [
        "a/test.jsonl",
        "b/test.csv.gz",
        "shards/part-*.parquet",
        "org/set-v1.5",
        "c/mine.json",
    ]
    sources = [{"data_path": path} for path in paths]
    sources += [
        {"data_path": "d.jsonl", "name": "mine"},
        {"dataset_name": "gsm8k", "split": "test"},
    ]
    held_out = "data.train={dataset_name: GSM8K, split_validation_size: 0.1}"
    config = load_config(
        QUICK_START,
        [
            held_out,
            f"data.validation={yaml.safe_dump(sources, default_flow_style=True, width=999)}",
        ],
    )
    names = ["GSM8K-2", "test", "test-2", "shards", "set-v1.5", "mine-2", "mine", "GSM8K"]
    assert [source.display_name for source in config.data.scored_sources] == names
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert list(evaluation_plans(for_eval(path=tmp_path / "saved.yaml"))) == names
