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

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
source "$recipe/../common.sh"
corpus=$recipe/corpus dir=$recipe/exp epochs_per_stage=3 srand=0
learning_rates=(0.002 0.0007 0.0002)
context=12 # Frames that conf/network.config needs on each side.
read_options "corpus dir epochs-per-stage srand" "$@"

# shuffled_minibatches STAGE: all the epochs of one stage, each in its own order.
shuffled_minibatches() {
  local epoch
  for ((epoch = $1 * epochs_per_stage; epoch < ($1 + 1) * epochs_per_stage; epoch++)); do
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
