#!/usr/bin/env bash
# Trains a continuous-space n-gram language model. The last line printed is its test perplexity, and the ratio of that
# to a Kneser-Ney 4-gram's.
set -euo pipefail

usage() {
  cat <<END
usage: $0 [--text FILE] [--dir DIR] [--epochs N] [--srand N]
  --text    UTF-8 text with one sentence a line (default: the King James Bible, from Debian's bible-kjv)
  --dir     where the split text, models and logs go (default: exp beside this script)
  --epochs  passes over the training text (default: 5)
  --srand   the random seed (default: 0)
END
}

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
source "$recipe/../common.sh"
text='' dir=$recipe/exp epochs=5 srand=0
read_options "text dir epochs srand" "$@"
[[ -n $text ]] || command -v bible > /dev/null || fail "the text is missing: install Debian's bible-kjv, or give --text"
command -v irstlm > /dev/null || fail "the baseline's toolkit is missing: install Debian's irstlm"

# perplexity PART: what scoring that part reported.
perplexity() {
  sed -En 's/.*Perplexity is ([^ ]*) .*/\1/p' "log/score.$1.log"
}

if [[ -n $text ]]; then
  python3 "$recipe/local/prepare_text.py" "$text" "$dir"
else
  python3 "$recipe/local/prepare_text.py" "bible -f gen1:1-rev22:21 | cut -d ' ' -f 2- |" "$dir"
fi
# From here on file names are relative, so that no specifier or pipe has to quote a folder's name.
cd "$dir"
mkdir -p log

step baseline python3 "$recipe/local/kneser_ney.py" . valid test > kneser_ney.perplexities
read -r valid_baseline test_baseline < kneser_ney.perplexities

sed "s/NUM_SYMBOLS/$(wc -l < words.txt | tr -d ' ')/g" "$recipe/conf/network.config" > network.config
order=$(($(sed -n 's/^input-node name=input dim=//p' network.config) + 1))
step init nnet-init --srand="$srand" network.config 0.raw
for part in train valid; do
  step egs.$part nnet-get-lm-egs --order=$order --srand="$srand" words.txt $part.txt ark:$part.egs
done

echo "Training for $epochs epochs; see $dir/log/fit.log"
step fit nnet-fit --config="$recipe/conf/fit.conf" --num-epochs="$epochs" --srand="$srand" --valid-egs=ark:valid.egs \
  0.raw ark:train.egs fit
cp fit/final.raw final.raw

for part in valid test; do
  step score.$part nnet-lm-score final.raw words.txt $part.txt $part.scores
done
echo "Validation perplexity: $(perplexity valid) for the network, $valid_baseline for Kneser-Ney"
echo "Test perplexity: $(perplexity test) for the network, $test_baseline for Kneser-Ney"
LC_ALL=C awk -v ours="$(perplexity test)" -v theirs="$test_baseline" \
  'BEGIN { printf "perplexity=%.2f ratio=%.3f\n", ours, ours / theirs }'
