"""Names the other things that Kaldi keeps in model files, when one is found in place of an nnet3 network."""

from nnet.errors import NnetError
from nnet.io.tokens import Reader

_NNET1 = "an nnet1 model"
# By first token, in lower case. Early nnet1 files start with their first component.
_KINDS = {
    token: kind
    for kind, tokens in {
        "a GMM model": "<dimension> <diaggmm> <diaggmmbegin> <fullgmm> <fullgmmbegin>",
        "a subspace GMM model": "<sgmm> <sgmm2>",
        _NNET1: "<affinetransform> <biasedlinearity> <lineartransform> <splice> <expand> <addshift> <rescale> <rbm>",
        "an nnet1 prototype": "<nnetproto>",
        "an i-vector extractor": "<ivectorextractor>",
        "a decision tree": "contextdependency",
        "an HMM topology": "<topology>",
    }.items()
    for token in tokens.split()
}


def refuse_foreign_model(reader: Reader) -> None:
    """Call this where a network should start. It reads nothing unless it raises."""
    token = reader.peek_token()
    if token == "<Nnet>":
        reader.token()
        kind = "an nnet2 model" if reader.peek_token() == "<NumComponents>" else _NNET1
    elif token.lower() in _KINDS:
        kind = _KINDS[token.lower()]
    else:
        return
    raise NnetError(f"this is {kind}; only nnet3 networks are supported")
