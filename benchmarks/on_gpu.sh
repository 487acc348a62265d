#!/usr/bin/env bash
# All that needs a GPU, most important first: rbnas doctor, the CUDA tests, the CUDA graph, the cascade's counts,
# the estimate of --estimate-for, one training on two GPUs over NCCL, the speed benchmarks, real results.
#
#   benchmarks/on_gpu.sh OUT [tests] [graph] [cascade] [estimate] [nccl] [speed] [results]
#
# It needs no network if rbnas's dependencies are installed, or WHEELS names a folder of them, and
# RBNAS_DATA_DIR holds MNIST, CIFAR-10 and checkpoints/. Results resume, so a time limit loses little.
set -euo pipefail
out=$(realpath -m "${1:?Give a folder for the output.}")
shift
cd "$(dirname "$0")/.."
mkdir -p "$out"
python=${PYTHON:-python3}

if [[ -n ${WHEELS:-} ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --target "$out/../rbnas-site" "$WHEELS"/*.whl
  export PYTHONPATH=$out/../rbnas-site${PYTHONPATH:+:$PYTHONPATH}
fi
# This stops the script if the GPU computes wrongly, or if there is none and the CUDA tests would skip.
"$python" -m robustbench_nas doctor --device cuda 2>&1 | tee "$out/doctor.log"

(($#)) || set -- tests graph cascade estimate nccl speed results
for part; do
  case $part in
    tests) "$python" -m pytest -m cuda ;;
    graph) "$python" -m benchmarks.speed --device cuda --only graph ;;
    cascade) "$python" -m benchmarks.cascade_accuracy --device cuda --data-dir "${RBNAS_DATA_DIR:?}" ;;
    # A miss is a finding, and no reason to skip the rest.
    estimate) "$python" -m benchmarks.gpu_estimate || echo "The estimate is not confirmed on this GPU." ;;
    nccl)
      if "$python" -c 'import torch; raise SystemExit(torch.cuda.device_count() < 2)'; then
        "$python" -m benchmarks.data_parallel --device cuda --images 49000
      else echo "Skipped: it needs two GPUs. The tests have used NCCL with one process."; fi ;;
    speed) "$python" -m benchmarks.speed --device cuda ${RBNAS_DATA_DIR:+--data-dir "$RBNAS_DATA_DIR"} ;;
    results) "$python" -m robustbench_nas bench --grid paper_tables --only table1 --device cuda --yes --out "$out/table1" ;;
    *) echo "Unknown part $part. Choose from: tests, graph, cascade, estimate, nccl, speed, results." >&2 && exit 2 ;;
  esac 2>&1 | tee "$out/$part.log"
done
