"""The three kinds of data that nnet-fit reads: examples, features with alignments, and images."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnet.api.fitting import as_table, open_examples
from nnet.cli.groups import group
from nnet.cli.image_options import image_options, take_image_options
from nnet.cli.program import option
from nnet.errors import NnetError, located

if TYPE_CHECKING:
    from nnet.data.aligned_epochs import Cutting
    from nnet.data.epochs import Epochs
    from nnet.model.network import Network
    from nnet.training.objectives import Criterion

# Labelled frames and extra left context, as in Kaldi's scripts.
_FEED_FORWARD_CHUNK, _RECURRENT_CHUNK = (8, 0), (20, 40)

alignment_options = group(
    option("num-frames", None, "Frames in a chunk: 8, or 20 for a recurrent network.", type=int, minimum=1),
    option("extra-left-context", None, "More frames before a chunk: 0, or 40 if recurrent.", type=int, minimum=0),
    option("extra-right-context", 0, "More frames after a chunk.", minimum=0),
    option("frame-subsampling-factor", 1, "Frames of features for each label of the alignments.", minimum=1),
    option("online-ivectors", "", "Table of i-vector matrices, for features with alignments."),
    option("online-ivector-period", 1, "Frames for each row of --online-ivectors.", minimum=1),
    option("valid-alignments", "", "Alignments for --valid-egs, if --alignments lacks them."),
)
data_options = group(
    option("valid-egs", "", "Data of the same kind as EGS, to measure after each epoch."),
    option("minibatch-size", "64", "The most sequences in a minibatch, or by their rows as in 128=64/256=32."),
    option("shuffle", True, "Take the data in a new random order in each epoch."),
    option("shift-frames", True, "Shift the inputs of chain examples by another frame in each epoch."),
    option("alignments", "", "Table with a pdf for each frame. EGS are then tables of features."),
    alignment_options,
    option("images", False, "EGS is a list of images, with a path and a label on each line."),
    image_options,
)


def open_data(
    names: Sequence[str], network: "Network", criterion: "Criterion", folder: str, is_training: bool, **given: Any
) -> "Epochs":
    from nnet.data.merging import SizeRule

    rule, shuffle = SizeRule(given["minibatch_size"]), given["shuffle"] and is_training
    if given["images"]:
        from nnet.data.image_epochs import ImageEpochs

        if len(names) > 1 or "output" not in network.output_names:
            raise NnetError("--images needs one list, and a network with the output 'output'")
        options = take_image_options(given)
        return ImageEpochs(names[0], options if is_training else options.for_validation(), network.dim("output"), rule)
    if not given["alignments"]:
        return open_examples(names, network, criterion, folder, is_training, **given)
    from nnet.data.aligned_epochs import AlignedEpochs

    alignments = (not is_training and given["valid_alignments"]) or given["alignments"]
    with located("--alignments"):
        cutting = _cutting(network, given)
    return AlignedEpochs(list(map(as_table, names)), as_table(alignments), cutting, rule, shuffle, folder)


def _cutting(network: "Network", given: dict[str, Any]) -> "Cutting":
    from nnet.data.aligned_epochs import Cutting
    from nnet.model.context import simple_context
    from nnet.model.demand import NodeGraph
    from nnet.training.objectives import is_quadratic

    left, right = simple_context(network)
    if is_quadratic(network, "output"):
        raise NnetError("the network's 'output' has the quadratic objective, which needs examples with dense targets")
    if ("ivector" in network.input_names) != bool(given["online_ivectors"]):
        raise NnetError("--online-ivectors must be given if the network has the input 'ivector', and only then")
    frames, extra = _RECURRENT_CHUNK if NodeGraph(network, ["output"]).has_cycle else _FEED_FORWARD_CHUNK
    step = given["frame_subsampling_factor"]
    return Cutting(
        -(-(given["num_frames"] or frames) // step),
        step,
        left + (extra if given["extra_left_context"] is None else given["extra_left_context"]),
        right + given["extra_right_context"],
        {name: network.dim(name) for name in ("output", *network.input_names)},
        given["online_ivectors"],
        given["online_ivector_period"],
    )
