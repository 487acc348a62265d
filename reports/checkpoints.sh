#!/usr/bin/env bash
# The commands behind reports/checkpoints. Run it from the repository's root, with RBNAS_DATA_DIR set.
# Give it the model file that `rbnas train --recipe fast` prints.
set -euo pipefail
published=benchmarks/reference_models.py:published:name
models=("$published=resnet20" "$published=resnet2b" "$1" --label "ResNet-20 (PGD)" --label ResNet-2B --label fast)
common=(--dataset cifar10 --limit 200 --out runs/checkpoints)

rbnas evaluate "${models[@]}" "${common[@]}" --eps 8/255 --eps l2:0.5 --eps l1:12 --distances
rbnas evaluate "$published=resnet20-pni" --label "ResNet-20 (PNI)" "${common[@]}" --eps 8/255
rbnas compare-attacks "${models[@]}" "${common[@]}" --eps 8/255 \
  --attack pgd --attack apgd-ce --attack apgd-t:steps=20 --attack square:queries=300 --attack cascade
