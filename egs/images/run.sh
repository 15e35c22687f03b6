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

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
source "$recipe/../common.sh"
corpus=/usr/share/datasets/fashion-mnist dir=$recipe/exp epochs=10 srand=0
read_options "corpus dir epochs srand" "$@"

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
