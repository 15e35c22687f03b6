#!/usr/bin/env bash
# Trains and tests a chain (LF-MMI) recogniser of connected digits. The last line printed holds the word error rates.
set -euo pipefail

usage() {
  cat <<END
usage: $0 [--corpus DIR] [--dir DIR] [--epochs N] [--srand N]
  --corpus  a checkout of the Free Spoken Digit Dataset (default: the synthetic corpus of egs/digits)
  --dir     where audio, features, models and logs go (default: exp beside this script)
  --epochs  passes over the data (default: 18)
  --srand   the random seed of the network (default: 0)
Kaldi's programs are taken from PATH, and then from \$KALDI_BIN or where 'make kaldi' puts them.
END
}

recipe=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
source "$recipe/../common.sh"
source "$recipe/local/common.sh"
corpus=$root/egs/digits/corpus dir=$recipe/exp epochs=18 srand=0
read_options "corpus dir epochs srand" "$@"
find_programs

# make_features PART: both kinds, normalised for each speaker.
make_features() {
  local kind
  for kind in mfcc fbank; do
    nnet-compute-feats --config="$recipe/conf/$kind.conf" "scp:$1/wav.scp" "ark,scp:$1/raw.ark,$1/raw.scp"
    compute-cmvn-stats --spk2utt="ark:$1/spk2utt" "scp:$1/raw.scp" "ark:$1/cmvn.ark"
    apply-cmvn --norm-vars=true --utt2spk="ark:$1/utt2spk" "ark:$1/cmvn.ark" "scp:$1/raw.scp" \
      "ark,scp:$1/$kind.ark,$1/$kind.scp"
  done
  rm "$1"/raw.{ark,scp}
}

make_lang() {
  python3 "$recipe/local/prepare_lang.py" "$recipe/conf/lexicon.txt" lang
  fstcompile lang/L.txt | fstarcsort --sort_type=olabel > lang/L.fst
  fstcompile lang/G.txt lang/G.fst
}

# Monophones, from a flat start. Each round estimates twice from one alignment, with more Gaussians, and aligns again.
train_gmm() {
  local gaussians
  gmm_features train > gmm/feats.ark
  gmm-init-mono --train-feats=ark:gmm/feats.ark lang/gmm.topo 39 gmm/final.mdl gmm/tree
  transcripts train | compile-train-graphs gmm/tree gmm/final.mdl lang/L.fst ark:- ark:gmm/graphs.ark
  align-equal-compiled ark:gmm/graphs.ark ark:gmm/feats.ark ark:gmm/ali.ark
  for gaussians in 0 0 0 90 120 160 200 250 300 300; do
    for _ in 1 2; do
      gmm-acc-stats-ali gmm/final.mdl ark:gmm/feats.ark ark:gmm/ali.ark gmm/stats
      gmm-est --mix-up=$gaussians --power=0.25 gmm/final.mdl gmm/stats gmm/final.mdl
    done
    gmm-align-compiled --acoustic-scale=0.1 --self-loop-scale=0.1 --beam=10 --retry-beam=40 \
      gmm/final.mdl ark:gmm/graphs.ark ark:gmm/feats.ark ark:gmm/ali.ark
  done
}

# Clusters the phones by their left neighbours, in the chain topology and at a third of the frame rate.
make_tree() {
  local context=(--context-width=2 --central-position=1)
  gmm-init-mono lang/chain.topo 39 chain/mono.mdl chain/mono.tree
  convert-ali --frame-subsampling-factor=3 gmm/final.mdl chain/mono.mdl chain/mono.tree ark:gmm/ali.ark ark:- |
    acc-tree-stats "${context[@]}" --ci-phones=1 chain/mono.mdl \
      "ark:subsample-feats --n=3 ark:gmm/feats.ark ark:- |" ark:- chain/stats
  cluster-phones "${context[@]}" chain/stats lang/sets.int chain/questions.int
  compile-questions "${context[@]}" lang/chain.topo chain/questions.int chain/questions
  build-tree "${context[@]}" --max-leaves=100 chain/stats lang/roots.int chain/questions lang/chain.topo chain/tree
  gmm-init-model chain/tree chain/stats lang/chain.topo chain/gmm.mdl
  copy-transition-model chain/gmm.mdl chain/0.trans_mdl
}

make_graphs() {
  ali-to-phones gmm/final.mdl ark:gmm/ali.ark ark:- |
    chain-est-phone-lm --num-extra-lm-states=100 ark:- chain/phone_lm.fst
  chain-make-den-fst chain/tree chain/0.trans_mdl chain/phone_lm.fst chain/den.fst chain/normalization.fst
  compile-graph chain/tree chain/0.trans_mdl lang/L.fst lang/G.fst chain/HCLG.fst
}

make_network() {
  local pdfs
  pdfs=$(tree-info chain/tree | awk '$1 == "num-pdfs" { print $2 }')
  sed "s/=NUM_PDFS/=$pdfs/" "$recipe/conf/network.xconfig" | nnet-xconfig - - | nnet-init --srand="$srand" - - |
    nnet-am-init chain/0.trans_mdl - chain/0.mdl
}

python3 "$recipe/local/prepare_data.py" "$corpus" "$dir"
cd "$dir"
mkdir -p log gmm chain

echo "Making features"
for part in train test_seen test_unseen; do step features.$part make_features $part; done
echo "Training a GMM, and aligning with it"
step lang make_lang
step gmm train_gmm
step lattices make_lattices train
echo "Making the tree, the graphs, the network and the examples"
step tree make_tree
step graphs make_graphs
step network make_network
step egs make_egs train chain/0.mdl

echo "Training the network"
nnet-fit --den-fst=chain/den.fst --num-epochs="$epochs" --minibatch-size=32 --srand="$srand" \
  --initial-learning-rate=0.002 --final-learning-rate=0.0002 --dropout-schedule='tdnn*=0,0@0.2,0.3@0.5,0' \
  chain/0.mdl ark:train/egs.ark fit

echo "Decoding"
for part in test_seen test_unseen; do step decode.$part decode $part fit/final.mdl > $part/wer; done
echo "wer_seen=$(< test_seen/wer) wer_unseen=$(< test_unseen/wer)"
