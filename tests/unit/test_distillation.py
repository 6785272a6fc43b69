"""These tests check distillation's losses by hand, its config, its tokenizer check and its plan."""

import math
from types import SimpleNamespace

import pytest
import torch
from tokenizers import normalizers

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.config.algorithms import ALGORITHMS
from nemo_rl.config.distillation_run import DistillationLossConfig
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.grpo_sections import GRPOConfig
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.errors import UserError
from nemo_rl.kernels.candidates import candidate_scores, over_all_shards, top_logits
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.losses.advantages import Outcomes, teacher_advantages
from nemo_rl.losses.distillation import DistillationLoss, distillation_metrics
from nemo_rl.models.top_k_heads import CandidateLogprobs
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.report import describe, refuse_unless_it_fits
from nemo_rl.plan.side_models import on_same_gpus
from nemo_rl.run.side_models import tokenizer_difference
from nemo_rl.run.teacher import Teacher
from tests.plans import plan_of, plan_offline_with_cached_shapes

BASE = ALGORITHMS["distillation"].default_config
OPD = "grpo.adv_estimator.name=opd", "teacher.model_name=any"
MIXED_SOURCES = "data.train=[{data_path: a.jsonl}, {data_path: b.jsonl, env_name: no_reward}]"
ONE_TARGET = Batch.of([torch.tensor([1])], [torch.tensor([2])])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # With the rest as a third token, q is (0.4, 0.1, 0.5) and p is (0.5, 0.25, 0.25).
        ({"kl_type": "forward"}, 0.165687),  # 0.4 ln 0.8 + 0.1 ln 0.4 + 0.5 ln 2
        ({"kl_type": "reverse"}, 0.167358),  # 0.5 ln 1.25 + 0.25 ln 2.5 + 0.25 ln 0.5
        # Over the teacher's two tokens, q is (0.8, 0.2) and p is (2/3, 1/3).
        # That makes 0.8 ln 1.2 + 0.2 ln 0.6, and 2/3 ln(5/6) + 1/3 ln(5/3).
        ({"kl_type": "forward", "zero_outside_topk": False}, 0.043692),
        ({"kl_type": "reverse", "zero_outside_topk": False}, 0.048728),
        ({"mixed_kl_weight": 0.25, "zero_outside_topk": False}, 0.047469),
        # Now p stays (0.5, 0.25), and the third token has 0.25.
        ({"kl_type": "forward", "zero_outside_topk": True}, 0.331374),  # 0.8 ln 1.6 + 0.2 ln 0.8
        # 0.5 ln 0.625 + 0.25 ln 1.25 + 0.25 (ln 0.25 + 100)
        ({"kl_type": "reverse", "zero_outside_topk": True}, 24.474210),
    ],
)
def test_the_loss_is_the_one_worked_out_by_hand(settings, expected):
    student = CandidateLogprobs(
        torch.tensor([[0.5, 0.25]]).log(),
        torch.tensor([1.5 * math.log(2)]),
        *torch.full([2, 1], -1.0),
    )
    batch = ONE_TARGET.with_columns(
        "target",
        teacher_top_logprobs=torch.tensor([[0.4, 0.1]]).log(),
        teacher_logprobs=torch.tensor([-3.0]),
        generation_logprobs=torch.tensor([-1.0]),
    )
    loss = DistillationLoss(DistillationLossConfig(**settings))(student, batch)
    assert (loss.total.item(), loss.weight) == (pytest.approx(expected, rel=1e-4), 1)
    means = distillation_metrics(loss.sums, "train")
    names = "topk_mass", "teacher_topk_mass", "sampled_kl"
    assert [means[f"train/{name}"] for name in names] == pytest.approx([0.75, 0.5, 2])


def test_a_top_k_that_holds_all_the_probability_gives_the_whole_kl_and_its_gradient():
    logits = torch.tensor([[3.0, 0.1, -2.0]], requires_grad=True)
    log_q, zero = torch.tensor([[0.2, 0.3, 0.5]]).log(), torch.zeros(1)
    columns = {"teacher_logprobs": zero, "generation_logprobs": zero}
    batch = ONE_TARGET.with_columns("target", teacher_top_logprobs=log_q, **columns)
    student = CandidateLogprobs(logits.log_softmax(1), zero, zero, zero)
    DistillationLoss(DistillationLossConfig(kl_type="forward"))(student, batch).total.backward()
    torch.testing.assert_close(logits.grad, logits.softmax(1) - log_q.exp())


def test_shards_give_the_scores_and_gradients_of_whole_logits_though_one_is_all_padding():
    random = torch.Generator().manual_seed(0)
    hidden, head = (torch.randn(rows, 6, generator=random).requires_grad_() for rows in (5, 24))
    shards = [(head[first : first + 8], HeadSlice(first, 13)) for first in (0, 8, 16)]
    logits = hidden @ head[:13].T / 0.5
    targets = torch.tensor([0, 7, 8, 12, 3])
    found = [top_logits(hidden, rows, targets, 10, 11, 0.5, 2, where) for rows, where in shards]
    values, ids, by_shard = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    target_logit, lse = by_shard.view(5, 3, 2).logsumexp(1).T
    torch.testing.assert_close(target_logit - lse, logits.log_softmax(1)[range(5), targets])
    ids = ids.gather(1, values.topk(10).indices)
    assert torch.equal(ids, logits[:, :11].topk(10).indices)

    by_shard = [candidate_scores(hidden, rows, ids, 0.5, 2, where) for rows, where in shards]
    scores, logprobs = over_all_shards(torch.stack(by_shard)), logits.log_softmax(1)
    expected = torch.cat([logprobs.gather(1, ids), -(logprobs.exp() * logprobs).sum(1, True)], 1)
    torch.testing.assert_close(scores, expected)
    weights = torch.randn(scores.shape, generator=random)
    ours, theirs = (torch.autograd.grad(it, (hidden, head), weights) for it in (scores, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("weight", "clip", "expected"),
    [(0, None, [0.5, -3, 0.25]), (2, None, [2.5, -1, -1.75]), (2, -1.5, [2.5, -1, -1.5])],
)
def test_the_sampled_tokens_advantage_is_its_gap_plus_the_weighted_reward(weight, clip, expected):
    """The rewards 1 and 0 have the advantages 1 and -1, and their samples 2 targets and 1."""
    outcomes = Outcomes(torch.tensor([[1.0, 0.0]]), torch.tensor([[2, 1]]), None, {})
    estimator = {"name": "opd", "reward_weight": weight}
    config = GRPOConfig(adv_estimator=estimator, advantage_clip_low=clip)
    advantages = teacher_advantages(torch.tensor([0.5, -3, 0.25]), outcomes, config)
    assert advantages.per_target.tolist() == pytest.approx(expected)


def test_the_teacher_never_reads_an_id_beyond_its_vocabulary_and_rules_it_out():
    def predict(batch, _):
        assert batch.tokens.max() < 10 and "routed_experts" not in batch
        return SimpleNamespace(unfiltered=torch.tensor([-1.0, -2.0]))

    batch = Batch.of([torch.tensor([1])], [torch.tensor([10, 9])])
    batch = batch.with_columns("token", routed_experts=torch.zeros(3, 1, 1))
    policy = SimpleNamespace(logprobs=lambda *_: SimpleNamespace(unfiltered=torch.full([2], -5.0)))
    assert Teacher(SimpleNamespace(predict=predict), 10, 1).gaps(policy, batch).tolist() == [-95, 3]


def test_tokenizers_differ_by_their_tokens_and_their_cuts_but_not_by_template_or_bos():
    own = tiny.tokenizer()
    assert tokenizer_difference(own, tiny.tokenizer(adds_bos=False, template="other")) is None
    larger = tiny.tokenizer(mask_token="<mask>")
    assert 'is "<mask>" to it and unknown to the policy' in tokenizer_difference(own, larger)
    lowering = tiny.tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert "cut a text" in tokenizer_difference(own, lowering)


@pytest.mark.parametrize(
    ("path", "overrides", "message"),
    [
        (
            BASE,
            ["distillation.topk_logits_k=1", "loss_fn.zero_outside_topk=false"],
            "nothing is learned",
        ),
        (BASE, ["loss_fn.mixed_kl_weight=2"], "mixed_kl_weight"),
        (BASE, ["teacher.dtensor_cfg.lora_cfg.enabled=true"], "a teacher is not trained"),
        (BASE, ["teacher.sequence_packing.logprob_mb_tokens=8"], "teacher: logprob_mb_tokens=8"),
        (BASE, ["checkpointing.metric_name=val:accuracy"], "needs validation rows with a reward"),
        (BASE, ["policy.train_global_batch_size=7"], "distillation.num_prompts_per_step=128"),
        (
            BASE,
            [
                "cluster={num_nodes: 2, gpus_per_node: 2}",
                "teacher.dtensor_cfg.tensor_parallel_size=4",
            ],
            "teacher.dtensor_cfg.tensor_parallel_size=4 is wider than a node",
        ),
        (QUICK_START, OPD[:1], "set teacher.model_name"),
        (QUICK_START, OPD[1:], "nothing would learn from the teacher"),
        (QUICK_START, [*OPD, "teacher.model_nam=x"], "did you mean .*model_name"),
        (QUICK_START, ["data.default.env_name=no_reward"], "this run needs rewards"),
        (
            QUICK_START,
            [*OPD, MIXED_SOURCES, "grpo.use_dynamic_sampling=true"],
            "would drop every group of a source",
        ),
        (
            QUICK_START,
            [*OPD, "data.default.env_name=no_reward", "grpo.adv_estimator.reward_weight=1"],
            "this run needs rewards",
        ),
        (
            QUICK_START,
            [*OPD, "grpo={num_generations_per_prompt: 1, adv_estimator: {reward_weight: 1}}"],
            "use 2 or more",
        ),
    ],
)
def test_a_bad_setting_is_named(path, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(path, overrides)


def test_nemo_rls_teacher_may_repeat_the_policys_keys_and_eval_reads_the_config():
    repeated = "teacher={optimizer: {name: any}, generation: {}, dtensor_cfg: {enabled: true}}"
    assert load_config(BASE, [repeated]).teacher == load_config(BASE).teacher
    scored = load_config(BASE, ["distillation.val_num_generations_per_prompt=3"], EvalRun)
    assert scored.samples_per_prompt == 3 and not scored.side_models


def test_stages_of_two_pipelines_meet_where_their_ranks_do():
    assert [on_same_gpus("abc", stage, 2) for stage in range(2)] == ["ab", "bc"]
    assert [on_same_gpus("ab", stage, 4) for stage in range(4)] == ["a", "a", "b", "b"]


@pytest.fixture
def plan(monkeypatch):
    plan_offline_with_cached_shapes(monkeypatch)
    return lambda *overrides: plan_of("distillation-gemma3*", *overrides)


def test_the_plan_holds_the_teachers_weights_on_the_gpus_or_on_the_host(plan):
    shared, offloaded = plan(), plan("teacher.dtensor_cfg.cpu_offload=true")
    weights = pytest.approx(2 * 27.01e9 / 8, rel=0.01)
    assert shared.phases["training"].side_models == weights and not shared.problems
    assert shared.phases["the teacher"].activations > 0
    assert (offloaded.phases["training"].side_models, offloaded.host.cpu_offload / 8) == (
        0,
        weights,
    )
    assert "google/gemma-3-27b-it, 27.01B" in describe(shared)
    with pytest.raises(UserError, match=r"change teacher\.dtensor_cfg to"):
        plan("teacher.dtensor_cfg.expert_parallel_size=2")


def test_engines_sleep_to_make_room_for_a_teacher_and_one_too_large_is_refused(plan):
    one_gpu = "cluster.gpus_per_node=1", "teacher.dtensor_cfg.tensor_parallel_size=1"
    assert not plan(*one_gpu, "teacher.model_name=google/gemma-3-1b-it").allocation.sleeps
    large = plan(*one_gpu)
    assert large.allocation.sleeps and large.phases["training"].side_models > 50 * GIB
    with pytest.raises(UserError, match=r"teacher\.dtensor_cfg\.cpu_offload=true"):
        refuse_unless_it_fits(plan(*one_gpu, "cluster.gpu_type=48GiB"))
