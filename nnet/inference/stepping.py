"""Cuts a sequence-to-sequence network into an encoder, and a decoder that computes one frame at a time."""

from copy import copy

from nnet.components.additive_attention import AttendingComponent
from nnet.data.parallel_text import OUTPUT, PREVIOUS, SOURCE
from nnet.errors import NnetError, located
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.frame_keys import Keys, pack
from nnet.model.frames import plan_frames
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, Network, Node, OutputNode
from nnet.model.reads import NodeReader

FIRST_FRAME = pack([0])
_STEPWISE = "IfDefined(Offset(node, -delay)) for its own past, and memory= or ReplaceIndex(node, t, k) for the encoder"


class SplitNetwork:
    """What passes between the parts is an output of `encoder` and an input of `decoder`, under a name with a slash.

    `memories` has that name for each node that attends. Every memory ends in a mask column, so it can be padded.
    `summaries` are single frames. `delays` has, for each value that the decoder reads later, the inputs that take it
    by their delay.
    """

    def __init__(self, network: Network) -> None:
        if sorted(network.input_names) != [PREVIOUS, SOURCE] or OUTPUT not in network.output_names:
            raise NnetError(f"the network needs the output '{OUTPUT}', and just the inputs '{SOURCE}' and '{PREVIOUS}'")
        for name in (SOURCE, PREVIOUS):
            if network.dim(name) != 1:
                raise NnetError(f"'{name}' must be one column of symbol numbers, but has {network.dim(name)}")
        self._network = network
        self.encoder = Network(dict(network.nodes), network.components)
        self.decoder = Network({}, dict(network.components))
        self.memories: dict[str, str] = {}
        self.summaries: list[str] = []
        self.delays: dict[str, dict[int, str]] = {}
        self._pending = [OUTPUT]
        while self._pending:
            if (name := self._pending.pop()) not in self.decoder.nodes:
                with located(f"node '{name}' cannot be computed a frame at a time"):
                    self.decoder.nodes[name] = self._stepwise_node(name)

    def encoder_frames(self, source: Keys) -> dict[str, Keys]:
        """The frames of each output of the encoder, for a source with these."""
        outputs = dict.fromkeys([OUTPUT, *self.delays], FIRST_FRAME)
        plans = plan_frames(self.encoder, {SOURCE: source, PREVIOUS: FIRST_FRAME}, outputs)
        for name in plans.keys() & self.decoder.nodes.keys():
            if PREVIOUS in self.encoder.ancestors([name]) and plans[name].frames[0] < FIRST_FRAME[0]:
                raise NnetError(f"node '{name}' cannot be computed a frame at a time: it has frames before t=0")
        memories = {own: memory.frames for name, own in self.memories.items() if (memory := plans[name].memory)}
        return memories | dict.fromkeys(self.summaries, FIRST_FRAME)

    def _stepwise_node(self, name: str) -> Node:
        node, reader = self._network.nodes[name], NodeReader(self._network, name)
        if name == SOURCE:
            raise NnetError(f"the decoder reads it at the frames of '{OUTPUT}'; a decoder may use {_STEPWISE}")
        if isinstance(node, InputNode | DimRangeNode):
            self._pending += reader.sources
            return node
        if not reader.has_plain_taps or any(reader.offsets) or reader.direction < 0:
            raise NnetError("its component reads other frames than the present one")
        node = node._replace(input=self._stepwise(node.input)) if reader.parts else node
        if not (isinstance(node, ComponentNode) and node.memory and isinstance(reader.component, AttendingComponent)):
            return node
        if self._reads_targets(node.memory):
            raise NnetError(f"its memory depends on '{PREVIOUS}'")
        memory, masked = node.memory, copy(reader.component)
        if not masked.use_mask:
            memory = Descriptor("Append", (*memory.parts, Descriptor("Const", value=1.0, numbers=(1,))))
        masked.use_mask, self.decoder.components[node.component] = True, masked
        self.memories[name] = self._pass_on(f"{name}/memory", memory)
        return node._replace(memory=Descriptor(NODE, name=self.memories[name]))

    def _stepwise(self, descriptor: Descriptor) -> Descriptor:
        if descriptor.form in (NODE, "Append", "Sum", "Const"):
            self._pending += [descriptor.name] * (descriptor.form == NODE)
            return descriptor._replace(operands=tuple(map(self._stepwise, descriptor.operands)))
        if descriptor.form == "ReplaceIndex" and descriptor.name == "t" and not self._reads_targets(descriptor):
            self.summaries.append(self._pass_on(f"summary/{len(self.summaries)}", descriptor))
            return Descriptor(NODE, name=self.summaries[-1])
        offset, read = descriptor.operands[0], list(descriptor.walk())[-1]
        is_delay = [inner.form for inner in descriptor.walk()] == ["IfDefined", "Offset", NODE]
        if not (is_delay and offset.numbers[0] < 0 == offset.numbers[1] and self._reads_targets(read)):
            raise NnetError(f"it reads {descriptor}; a decoder may use {_STEPWISE}")
        present, delay = f"{read.name}/present", -offset.numbers[0]
        self.encoder.nodes[present] = self.decoder.nodes[present] = OutputNode(read._replace(value=1.0), "linear")
        past = self.delays.setdefault(present, {})[delay] = f"{read.name}/{delay}"
        self.decoder.nodes[past] = InputNode(self._network.dim(read.name))
        self._pending.append(read.name)
        return read._replace(name=past)

    def _pass_on(self, name: str, descriptor: Descriptor) -> str:
        self.encoder.nodes[name] = OutputNode(descriptor, "linear")
        self.decoder.nodes[name] = InputNode(self.encoder.dim(name))
        return name

    def _reads_targets(self, descriptor: Descriptor) -> bool:
        return PREVIOUS in self._network.ancestors(descriptor.sources)
