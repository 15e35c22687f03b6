#!/usr/bin/env bash
# Trains a grapheme-to-phoneme model on CMUdict. The last line printed has the test set's word and phone error rates.
set -euo pipefail

usage() {
  cat <<END
usage: $0 [--dictionary FILE] [--dir DIR] [--epochs N] [--srand N]
  --dictionary  lines of a word and its phones (default: where Debian's pocketsphinx-en-us puts CMUdict)
  --dir         where examples, models and logs go (default: exp beside this script)
  --epochs      passes over the training words (default: 6)
  --srand       the random seed (default: 0)
END
}

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
source "$recipe/../common.sh"
dictionary=/usr/share/pocketsphinx/model/en-us/cmudict-en-us.dict dir=$recipe/exp epochs=6 srand=0
read_options "dictionary dir epochs srand" "$@"
[[ -e $dictionary ]] || fail "$dictionary does not exist; CMUdict is in Debian's package pocketsphinx-en-us"

echo "Making examples"
python3 "$recipe/local/prepare_data.py" "$dictionary" "$dir"
# From here on file names are relative, so that no specifier or pipe has to quote a folder's name.
cd "$dir"
mkdir -p log
for part in train valid; do
  step egs.$part nnet-get-text-egs letters.txt phones.txt $part.letters $part.phones ark:$part.egs
done

step init nnet-init --srand="$srand" network.config 0.raw
echo "Training for $epochs epochs; see $dir/log/fit.log"
# The examples of a minibatch all have one length. Momentum mixes the lengths again.
step fit nnet-fit --valid-egs=ark:valid.egs --srand="$srand" --num-epochs="$epochs" --minibatch-size=64 \
  --initial-learning-rate=0.015 --final-learning-rate=0.001 --momentum=0.9 0.raw ark:train.egs fit
cp fit/final.raw final.raw

for part in valid test; do
  step generate.$part nnet-generate --min-length=1 final.raw letters.txt phones.txt $part.words $part.lexicon
done
echo "The lexicon of the test words is $dir/test.lexicon"
echo "Validation set: $(python3 "$recipe/local/score.py" valid.phones valid.lexicon)"
python3 "$recipe/local/score.py" test.phones test.lexicon
