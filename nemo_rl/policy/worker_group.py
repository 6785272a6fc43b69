"""`Policy` starts the training workers of a run, and lets the controller use their models."""

from collections.abc import Mapping, Sequence

import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import Actor, results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.base_run import Device
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.models.heads import Head
from nemo_rl.policy.model_group import ModelGroup
from nemo_rl.policy.trainer import SideModel, check_model_name
from nemo_rl.policy.worker import PolicyWorker, RankInfo
from nemo_rl.sampling import Sampling


class Policy(ModelGroup):
    """A policy starts one worker on each of `devices`. They hold no model until `load`."""

    def __init__(self, cluster: Cluster, config: PolicyConfig, devices: Sequence[Device]) -> None:
        self.devices = devices
        self._cluster = cluster
        self.side_models: dict[str, ModelGroup] = {}
        """These are the other models that the workers hold, each in a layout of its own."""
        workers: list[Actor[PolicyWorker]] = [
            cluster.spawn(
                f"policy {rank}",
                PolicyWorker.__module__,
                node,
                range(len(cluster.nodes[node].gpu_ids)),
                config.dtensor_cfg.env_vars,
            )
            for rank, (node, _) in enumerate(devices)
        ]
        super().__init__("policy", config, workers)

    def load(
        self,
        base_model: HfCheckpoint,
        frozen_models: Sequence[str],
        token_limit: int | None,
        engine_memory_fraction: float,
        side_models: Mapping[str, SideModel],
        heads: Mapping[str, Head],
    ) -> None:
        """Load the models on every worker, as `Trainer` describes, and set their token budgets.

        `token_limit` caps the policy's budgets of "auto". `engine_memory_fraction` of each GPU is
        left to colocated engines that never sleep.
        """
        self._models = ("policy", *frozen_models, *side_models)
        on_gpus = self._cluster.device_type == "cuda"
        rendezvous = self._cluster.rendezvous(self.devices[0].node)
        models = self.config, base_model, frozen_models, side_models, heads
        building = []
        for rank, (worker, (_, index)) in enumerate(zip(self._workers, self.devices, strict=True)):
            device = torch.device("cuda", index) if on_gpus else torch.device("cpu")
            rank_info = RankInfo(
                rendezvous, rank, len(self._workers), device, engine_memory_fraction
            )
            building.append(worker.build(PolicyWorker, rank_info, *models))
        results(building)
        self.device_name = results(self.on_all(PolicyWorker.device_name))[0]
        self.kernels = results(self.on_all(PolicyWorker.kernels))[0]
        self.size_micro_batches(base_model.config, on_gpus, token_limit)
        for name, side in side_models.items():
            self.side_models[name] = ModelGroup(name, side.config, self._workers)
            self.side_models[name].size_micro_batches(side.base_model.config, on_gpus)

    def logprobs(self, batch: Batch, sampling: Sampling, model: str = "policy") -> Logprobs:
        """Return the named model's log-probabilities of the targets of `batch`, in its order."""
        check_model_name(model, self._models)
        side = self.side_models.get(model)
        logprobs: Logprobs = (
            side.predict(batch, sampling) if side else self._predict(batch, sampling, model)
        )
        return logprobs
