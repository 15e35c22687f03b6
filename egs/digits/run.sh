#!/usr/bin/env bash
# Trains and tests a CNN + TDNN-F classifier of spoken digits. The last line printed is the test accuracy.
set -euo pipefail

usage() {
  cat <<END
usage: $0 [--corpus DIR] [--dir DIR] [--epochs-per-stage N] [--srand N]
  --corpus            a checkout of the Free Spoken Digit Dataset (default: the synthetic corpus beside this script)
  --dir               where features, models and logs go (default: exp beside this script)
  --epochs-per-stage  passes over the data at each of the three learning rates (default: 3)
  --srand             the random seed (default: 0)
END
}
fail() { echo "$0: $1" >&2; exit 1; }

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
root=${recipe%/egs/*}
corpus=$recipe/corpus dir=$recipe/exp epochs=3 srand=0
learning_rates=(0.002 0.0007 0.0002)
context=12 # Frames that conf/network.config needs on each side.

while (($#)); do
  case $1 in
    -h | --help) usage; exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --corpus) corpus=${2-} ;;
    --dir) dir=${2-} ;;
    --epochs-per-stage) epochs=${2-} ;;
    --srand) srand=${2-} ;;
    *) usage >&2; fail "unknown argument $1" ;;
  esac
  [[ -n ${2-} ]] || fail "$1 needs a value"
  shift 2
done
[[ $epochs =~ ^[1-9][0-9]*$ ]] || fail "--epochs-per-stage must be a positive integer, not $epochs"
[[ $srand =~ ^(0|[1-9][0-9]{0,4})$ ]] || fail "--srand must be an integer from 0 to 99999, not $srand"
[[ $dir == /* ]] || dir=$PWD/$dir

# This checkout's programs, on the active virtual environment or else the one that `make demo` sets up.
export PATH=$root/bin:${VIRTUAL_ENV:-$root/.venv}/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# step NAME COMMAND...: runs the command with its messages in log/NAME.log, and shows them if it fails.
step() {
  local log=log/$1.log
  "${@:2}" 2> "$log" || { tail -n 20 "$log" >&2; fail "step $1 failed; its log is $dir/$log"; }
}

# shuffled_minibatches STAGE: all the epochs of one stage, each in its own order.
shuffled_minibatches() {
  local epoch
  for ((epoch = $1 * epochs; epoch < ($1 + 1) * epochs; epoch++)); do
    nnet-shuffle-egs --srand=$((srand * 1000 + epoch)) ark:train/egs.ark ark:- || exit
  done | nnet-merge-egs --minibatch-size=64 ark:- ark:-
}

# train STAGE: from STAGE.raw to the next model.
train() {
  shuffled_minibatches "$1" |
    nnet-train --srand=$((srand + $1)) "nnet-copy --learning-rate=${learning_rates[$1]} $1.raw - |" ark:- $(($1 + 1)).raw
}

# objective NAME: the log-probability per frame that a step reported.
objective() {
  sed -En "s/.*Overall (average objective function|log-likelihood) for 'output' is ([^ ]*) .*/\2/p" "log/$1.log"
}

python3 "$recipe/local/prepare_data.py" "$corpus" "$dir"
# From here on file names are relative, so that no specifier or pipe has to quote a folder's name.
cd "$dir"
mkdir -p log

for part in train test; do
  echo "Making features and examples for $part"
  segments=
  [[ ! -e $part/segments ]] || segments=--segments=$part/segments
  step feats.$part nnet-compute-feats --config="$recipe/conf/fbank.conf" $segments scp:$part/wav.scp ark:$part/feats.ark
  step targets.$part python3 "$recipe/local/make_targets.py" ark:$part/feats.ark > $part/targets.txt
  # Chunks of 7 frames take in the shortest words; each further size would be one more shape to compile.
  step egs.$part nnet-get-egs --num-pdfs=10 --left-context=$context --right-context=$context --num-frames=20,7 \
    ark:$part/feats.ark ark:$part/targets.txt ark:$part/egs.ark
done

step init nnet-init --srand="$srand" "$recipe/conf/network.config" 0.raw
for stage in "${!learning_rates[@]}"; do
  step "train.$stage" train "$stage"
  echo "Trained at learning rate ${learning_rates[stage]}: log-probability $(objective "train.$stage") per frame"
done
cp ${#learning_rates[@]}.raw final.raw

step prob nnet-compute-prob final.raw "ark:nnet-merge-egs --minibatch-size=1:256 ark:test/egs.ark ark:- |"
echo "Test set: log-probability $(objective prob) per frame"
step compute nnet-compute final.raw ark:test/feats.ark ark:test/log_posteriors.ark
python3 "$recipe/local/score.py" ark:test/log_posteriors.ark
