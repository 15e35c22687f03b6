#!/usr/bin/env bash
# Trains and tests a residual CNN on Fashion-MNIST, from PNG files. The last line printed is the test accuracy.
set -euo pipefail

usage() {
  cat <<END
usage: $0 [--corpus DIR] [--dir DIR] [--epochs N] [--srand N]
  --corpus  the folder of Fashion-MNIST's four .gz files (default: where Debian's dataset-fashion-mnist puts them)
  --dir     where images, models and logs go (default: exp beside this script)
  --epochs  passes over the training images (default: 10)
  --srand   the random seed (default: 0)
END
}
fail() { echo "$0: $1" >&2; exit 1; }

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
root=${recipe%/egs/*}
corpus=/usr/share/datasets/fashion-mnist dir=$recipe/exp epochs=10 srand=0

while (($#)); do
  case $1 in
    -h | --help) usage; exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --corpus) corpus=${2-} ;;
    --dir) dir=${2-} ;;
    --epochs) epochs=${2-} ;;
    --srand) srand=${2-} ;;
    *) usage >&2; fail "unknown argument $1" ;;
  esac
  [[ -n ${2-} ]] || fail "$1 needs a value"
  shift 2
done
[[ $epochs =~ ^[1-9][0-9]*$ ]] || fail "--epochs must be a positive integer, not $epochs"
[[ $srand =~ ^(0|[1-9][0-9]{0,4})$ ]] || fail "--srand must be an integer from 0 to 99999, not $srand"
[[ $dir == /* ]] || dir=$PWD/$dir

# This checkout's programs, on the active virtual environment or else the one that `make demo` sets up.
export PATH=$root/bin:${VIRTUAL_ENV:-$root/.venv}/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# step NAME COMMAND...: runs the command with its messages in log/NAME.log, and shows them if it fails.
step() {
  local log=log/$1.log
  "${@:2}" 2> "$log" || { tail -n 20 "$log" >&2; fail "step $1 failed; its log is $dir/$log"; }
}

# evaluate PART
evaluate() {
  nnet-get-image-egs --config="$recipe/conf/images.conf" --train=false --num-classes=10 "$1.list" ark:- |
    nnet-merge-egs --minibatch-size=1:50 ark:- ark:- | nnet-compute-prob final.raw ark:-
}

# accuracy PART: the percentage that evaluating it reported.
accuracy() {
  sed -En "s/.*Overall accuracy for 'output' is ([^ ]*) .*/\1/p" "log/prob.$1.log" |
    LC_ALL=C awk '{ printf "%.2f", 100 * $1 }'
}

echo "Writing the images as PNG files"
python3 "$recipe/local/prepare_data.py" "$corpus" "$dir"
# From here on file names are relative, so that no specifier or pipe has to quote a folder's name.
cd "$dir"
mkdir -p log

step xconfig nnet-xconfig "$recipe/conf/network.xconfig" network.config
step init nnet-init --srand="$srand" network.config 0.raw
echo "Training for $epochs epochs; see $dir/log/fit.log"
step fit nnet-fit --images --config="$recipe/conf/images.conf" --mirror --valid-egs=valid.list --srand="$srand" \
  --num-epochs="$epochs" --minibatch-size=64 --initial-learning-rate=0.003 --final-learning-rate=0.0001 \
  0.raw train.list fit
cp fit/final.raw final.raw

for part in valid test; do
  step prob.$part evaluate $part
done
echo "Validation accuracy: $(accuracy valid)"
echo "accuracy=$(accuracy test)"
