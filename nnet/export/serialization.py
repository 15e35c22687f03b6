"""From expressions to an ONNX model."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from nnet.errors import NnetError
from nnet.export.sizes import Sizes, Varying
from nnet.export.values import ARGUMENT, CONSTANT, RESULT, SIZE, Value, calculate, integers

OPSET = 17
_IR_VERSION = 8
_MOST_BYTES = 2**31 - 2**24  # of constants: a protocol buffer holds 2 GiB


class Body(NamedTuple):
    """The attribute of a Scan. Whatever does not depend on its arguments is computed outside it."""

    arguments: Sequence[Value]
    results: Sequence[Value]


class Port(NamedTuple):
    """An input or output of the model. A name among its dims stands for a free one."""

    value: Value
    dims: Sequence[int | str]


def make_model(inputs: Mapping[str, Port], output: Port, periods: Value, batch: Value) -> ModelProto:
    """`periods` and `batch` are the run-time values that varying sizes follow from."""
    writer = _Writer(periods, batch, {port.value: name for name, port in inputs.items()})
    graph = GraphProto(name="nnet")
    writer.write(graph, [output.value], ["output"])
    graph.input.extend([_described(name, port.dims) for name, port in inputs.items()])
    graph.output.append(_described("output", output.dims))
    model = ModelProto(ir_version=_IR_VERSION, producer_name="nnet", opset_import=[helper.make_opsetid("", OPSET)])
    model.graph.CopyFrom(graph)
    return model


def _described(name: str, dims: Sequence[int | str] | Sizes) -> ValueInfoProto:
    shape = [None if isinstance(dim, Varying) else dim for dim in dims]
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _needed(results: Sequence[Value]) -> list[Value]:
    """In the order in which they were made."""
    found, pending = set(), list(results)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.inputs
    return sorted(found, key=lambda value: value.serial)


class _Writer:
    def __init__(self, periods: Value, batch: Value, names: dict[Value, str]) -> None:
        self._factors = (integers(1), periods, batch, calculate("Mul", periods, batch))
        self._names, self._numbers = names, count()
        self._sizes: dict[Varying, Value] = {}
        self._constants: dict[object, str] = {}
        self._bytes = 0

    def write(self, graph: GraphProto, results: Sequence[Value], names: Sequence[str]) -> None:
        self._define(graph, _needed(results))
        for result, name in zip(results, names, strict=True):
            graph.node.append(helper.make_node("Identity", [self._name(graph, result)], [name], f"{name}/Identity"))

    def _define(self, graph: GraphProto, values: Sequence[Value]) -> None:
        for value in values:
            if value in self._names or value.operator == CONSTANT:
                continue
            if value.operator == SIZE:
                self._define(graph, _needed([formula := self._formula(value.attributes["size"])]))
                self._names[value] = self._names[formula]
            elif value.operator == RESULT:
                self._names[value] = f"{self._names[value.inputs[0]]}/{value.attributes['index']}"
            else:
                graph.node.append(self._node(graph, value))

    def _new_name(self, value: Value) -> str:
        return f"{value.layer}{'/' * bool(value.layer)}{value.operator}_{next(self._numbers)}"

    def _node(self, graph: GraphProto, value: Value) -> NodeProto:
        name = self._names[value] = self._new_name(value)
        attributes, outputs = value.attributes, [name]
        if body := attributes.get("body"):
            attributes = attributes | {"body": self._body(graph, body, name)}
            outputs = [f"{name}/{index}" for index in range(len(body.results))]
        inputs = [self._name(graph, source) for source in value.inputs]
        return helper.make_node(value.operator, inputs, outputs, name, **attributes)

    def _body(self, outer: GraphProto, body: Body, name: str) -> GraphProto:
        inside, needed = set(body.arguments), _needed(body.results)
        for value in needed:
            if value.operator != ARGUMENT and not inside.isdisjoint(value.inputs):
                inside.add(value)
        self._define(outer, [value for value in needed if value not in inside])
        self._names |= {argument: self._new_name(argument) for argument in body.arguments}
        graph, names = GraphProto(name=name), [f"{name}/result_{index}" for index in range(len(body.results))]
        self.write(graph, body.results, names)
        graph.input.extend([_described(self._names[argument], argument.shape) for argument in body.arguments])
        graph.output.extend([_described(own, result.shape) for own, result in zip(names, body.results, strict=True)])
        return graph

    def _formula(self, size: Varying) -> Value:
        if size not in self._sizes:
            pairs = zip(size.coefficients(), self._factors, strict=True)
            total, *terms = (factor if by == 1 else calculate("Mul", factor, by) for by, factor in pairs if by)
            for term in terms:
                total = calculate("Add", total, term)
            self._sizes[size] = total
        return self._sizes[size]

    def _name(self, graph: GraphProto, value: Value) -> str:
        """A constant is kept in the graph that uses it, where runtimes pack it and the quantiser finds it."""
        if (array := value.array) is None:
            return self._names[value]
        key = (graph.name, array.shape, array.dtype, array.tobytes()) if array.size <= 8 else (graph.name, value)
        if key not in self._constants:
            self._bytes += array.nbytes
            if self._bytes > _MOST_BYTES:
                raise NnetError("the parameters exceed the 2 GiB that an ONNX file holds")
            self._constants[key] = self._new_name(value)
            graph.initializer.append(numpy_helper.from_array(np.asarray(array, order="C"), self._constants[key]))
        return self._constants[key]
