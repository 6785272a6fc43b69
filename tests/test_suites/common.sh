# Each script sets NODES, STEPS, MINUTES and its checks, and then sources this file.
# Usage: llm/NAME.sh [--rehearse | --rehearse-on-gpu] [overrides]. docs/reference/recipes.md has the rest.
set -eo pipefail

script=$(realpath "$0")
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
name=${script#"$root/tests/test_suites/"}

python=(uv run --project "$root" python)
if [ -n "$NEMO_RL_PYTHON" ]; then
  python=("$NEMO_RL_PYTHON")
fi

export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${python[@]}" -P -m tests.test_suites.suite \
  --recipe="$root/configs/recipes/${name%.sh}.yaml" \
  --nodes="$NODES" --steps="$STEPS" --minutes="$MINUTES" \
  "${CHECKS[@]/#/--check=}" "${TRAINED_MODEL_CHECKS[@]/#/--trained-model-check=}" "$@"
