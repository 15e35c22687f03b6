#!/usr/bin/env bash
# Adapts the model of egs/digits-chain to its unseen speaker. The last line printed holds the word error rates.
set -euo pipefail

usage() {
  cat <<END
usage: $0 [--source DIR] [--dir DIR] [--freeze PATTERNS] [--epochs N] [--srand N]
  --source  the folder of a finished egs/digits-chain (default: its exp)
  --dir     where examples, models and logs go (default: exp beside this script)
  --freeze  patterns of the layers that do not learn (default: '$default_freeze')
  --epochs  passes over the adaptation data (default: 10)
  --srand   the random seed (default: 0)
Kaldi's programs are taken from PATH, and then from \$KALDI_BIN or where 'make kaldi' puts them.
END
}

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
source "$recipe/../common.sh"
source "$recipe/../digits-chain/local/common.sh"
default_freeze='prefinal* output*'
source=$root/egs/digits-chain/exp dir=$recipe/exp freeze=$default_freeze epochs=10 srand=0
read_options "source dir freeze epochs srand" "$@"
[[ $source == /* ]] || source=$PWD/$source
[[ -f $source/fit/final.mdl ]] || fail "$source has no fit/final.mdl: run egs/digits-chain/run.sh first"
[[ ! $source -ef $dir ]] || fail "--dir must differ from --source"
find_programs

# select_utterances PART CONDITION: those of the unseen speaker whose line number, NR, meets the awk condition.
select_utterances() {
  awk "$2" "$source/test_unseen/text" > "$1/text"
  for kind in mfcc fbank; do
    subset-feats --include="$1/text" ark:- "ark:$1/$kind.ark" < "$source/test_unseen/$kind.ark"
  done
}

mkdir -p "$dir"/{log,adapt,test,lang,gmm,chain}
cd "$dir"
cp "$source"/lang/{words.txt,L.fst} lang
cp "$source"/gmm/{final.mdl,tree} gmm
cp "$source"/chain/{tree,0.trans_mdl,den.fst,normalization.fst,HCLG.fst} chain
cp "$source/fit/final.mdl" source.mdl

echo "Making examples from every fourth utterance"
step select.adapt select_utterances adapt 'NR % 4 == 1'
step select.test select_utterances test 'NR % 4 != 1'
step lattices make_lattices adapt
step egs make_egs adapt source.mdl

echo "Adapting the network"
nnet-fit --den-fst=chain/den.fst --freeze="$freeze" --num-epochs="$epochs" --minibatch-size=16 \
  --initial-learning-rate=0.0005 --final-learning-rate=0.0001 --srand="$srand" source.mdl ark:adapt/egs.ark fit

echo "Decoding the other utterances"
step decode.before decode test source.mdl > test/wer.before
step decode.after decode test fit/final.mdl > test/wer.after
echo "wer_before=$(< test/wer.before) wer_after=$(< test/wer.after)"
