# What egs/digits-chain and egs/finetune share. File names are relative to the folder that the recipe works in, so that
# no specifier or pipe has to quote a folder's name. A PART is a folder there with text, mfcc.ark and fbank.ark.
# shellcheck shell=bash

# Only the best path is wanted, and the lattices of a poor model would take very long to determinise.
search_options=(--beam=15 --lattice-beam=1 --determinize-lattice=false --allow-partial=true)

# Kaldi comes last on PATH, because its older tools share some names with ours.
find_programs() {
  local kaldi=${KALDI_BIN:-$root/.kaldi/bin}
  [[ $kaldi == /* ]] || kaldi=$PWD/$kaldi
  export PATH=$PATH:$kaldi LC_ALL=C
  hash chain-get-supervision fstcompile 2> /dev/null ||
    fail "Kaldi's and OpenFst's programs are needed: run 'make kaldi', set KALDI_BIN, or put them on PATH"
}

# transcripts PART: its text as word numbers.
transcripts() {
  awk 'NR == FNR { number[$1] = $2; next } { for (i = 2; i <= NF; i++) $i = number[$i]; print }' \
    lang/words.txt "$1/text"
}

# gmm_features PART
gmm_features() { select-feats 0-12 "ark:$1/mfcc.ark" ark:- | add-deltas ark:- ark:-; }

# make_lattices PART: the GMM's likely alignments of each transcript.
make_lattices() {
  transcripts "$1" |
    compile-train-graphs --transition-scale=1.0 --self-loop-scale=0.1 gmm/tree gmm/final.mdl lang/L.fst \
      ark:- "ark:$1/graphs.ark"
  gmm_features "$1" |
    gmm-latgen-faster --acoustic-scale=0.1 --beam=20 --lattice-beam=20 --word-determinize=false \
      gmm/final.mdl "ark:$1/graphs.ark" ark,s,cs:- "ark:$1/lattices.ark"
}

# make_egs PART MODEL: PART/egs.ark, with the context that the model needs at any shift of the frames.
make_egs() {
  local left right
  read -r left right < <(nnet-am-info "$2" | awk '/^(left|right)-context:/ { printf "%d ", $2 + 1 } END { print "" }')
  lattice-align-phones --replace-output-symbols=true gmm/final.mdl "ark:$1/lattices.ark" ark:- |
    chain-get-supervision --lattice-input=true --frame-subsampling-factor=3 --left-tolerance=5 --right-tolerance=5 \
      chain/tree chain/0.trans_mdl ark:- ark:- |
    nnet3-chain-get-egs --left-context="$left" --right-context="$right" --num-frames=140,100,160 \
      --frame-subsampling-factor=3 "ark:$1/fbank.ark" ark,s,cs:- ark:- |
    # This drops the chunks that the denominator has no path for. nnet3-chain-get-egs would write them out malformed.
    nnet3-chain-normalize-egs chain/normalization.fst ark:- "ark:$1/egs.ark"
}

# decode PART MODEL: prints the word error rate, and leaves the word numbers in PART/hypotheses.
decode() {
  nnet-compute --frame-subsampling-factor=3 "$2" "ark:$1/fbank.ark" ark:- |
    latgen-faster-mapped --acoustic-scale=1.0 "${search_options[@]}" \
      chain/0.trans_mdl chain/HCLG.fst ark:- ark:/dev/null "ark,t:$1/hypotheses"
  word_error_rate "$1"
}

# word_error_rate PART: that of PART/hypotheses, in percent.
word_error_rate() {
  transcripts "$1" | compute-wer --mode=strict ark:- "ark:$1/hypotheses" | awk '/^%WER/ { print $2 }'
}
