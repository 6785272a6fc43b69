# This RayJob runs GRPO on two nodes of 8 GPUs. The controller runs on a head node with no GPU.
# docs/guides/clusters.md explains it. Replace YOUR_IMAGE and YOUR_DEVICE below, and then run:
#
#   kubectl apply -f examples/kuberay.yaml
#
# The image needs this package and ray[default]. The cluster needs a ReadWriteMany volume claim
# named nemo-rl.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nemo-rl
spec:
  entrypoint: >-
    nemo-rl grpo --config configs/grpo_math_1B.yaml
    cluster.num_nodes=2 cluster.gpus_per_node=8 cluster.device=cuda
    checkpointing.checkpoint_dir=/shared/results/grpo logger.log_dir=/shared/logs
  backoffLimit: 3 # Each retry gets a new cluster, and resumes from the last checkpoint.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_IMAGE
              env: &env
                - {name: HF_HOME, value: /shared/hf_home}
                - {name: XDG_CACHE_HOME, value: /shared/cache} # Compiled kernels outlive a retry.
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # `ray job stop` sends SIGTERM, and waits this long for a step and a save.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "900"}
              resources:
                limits: {cpu: 8, memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: nemo-rl}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {disable-usage-stats: "true"}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  # Without an RDMA device, NCCL silently uses TCP between nodes. Your cluster's
                  # name for one is under Allocatable in `kubectl describe node`.
                  limits: {nvidia.com/gpu: 8, rdma/YOUR_DEVICE: 1, cpu: 64, memory: 512Gi}
                securityContext:
                  capabilities: {add: [IPC_LOCK]} # RDMA pins memory.
                volumeMounts: *mounts
            volumes: *volumes
