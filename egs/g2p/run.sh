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
fail() { echo "$0: $1" >&2; exit 1; }

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
root=${recipe%/egs/*}
dictionary=/usr/share/pocketsphinx/model/en-us/cmudict-en-us.dict dir=$recipe/exp epochs=6 srand=0

while (($#)); do
  case $1 in
    -h | --help) usage; exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --dictionary) dictionary=${2-} ;;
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
[[ -e $dictionary ]] || fail "$dictionary does not exist; CMUdict is in Debian's package pocketsphinx-en-us"
[[ $dir == /* ]] || dir=$PWD/$dir

# This checkout's programs, on the active virtual environment or else the one that `make demo` sets up.
export PATH=$root/bin:${VIRTUAL_ENV:-$root/.venv}/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# step NAME COMMAND...: runs the command with its messages in log/NAME.log, and shows them if it fails.
step() {
  local log=log/$1.log
  "${@:2}" 2> "$log" || { tail -n 20 "$log" >&2; fail "step $1 failed; its log is $dir/$log"; }
}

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
