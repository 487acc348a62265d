#!/usr/bin/env bash
# The two audits, with the networks' size and the shared weights of robust_search's laptop profile.
#
#   reports/audits.sh cells|residual [OPTION OF audit-search]...
set -euo pipefail
case ${1:-} in
  residual) own=(--space residual:max_multiply_adds=6.1e6 --set train.epoch_images=46080) ;;
  cells)
    own=(--space edges --set train.epoch_images=32000 --held-out 1000)
    own+=(--set network.stem_stride=2 --set network.max_multiply_adds=6.1e6)
    for key in trials=53 channels=8 stem_stride=2 optimizer=adam lr=0.005 weight_decay=0 batch_size=32 \
      epoch_images=1920 held_out=320 eps_warmup=0.5 pad=4 flip=true; do
      own+=(--set "search.$key")
    done
    ;;
  *) echo "Say which audit: cells or residual." >&2 && exit 2 ;;
esac
exec "${PYTHON:-python3}" -m robustbench_nas audit-search --recipe fast --set defaults=fixed --set train.epochs=1 "${own[@]}" "${@:2}"
