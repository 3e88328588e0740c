"""A policy as one ONNX graph, from what a player knows to a level."""

from typing import Any

from onnx import TensorProto, helper

from surefoot.streaming.export.tracing import Tracer, Value
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.simulator import HISTORY, Player


def to_onnx(policy: StreamPolicy) -> Any:
    """Its inputs are the fields of `Player` that the policy reads, as float32 with a batch axis."""
    tracer, levels = Tracer(), policy.outlook.levels
    widths = Player((), (), (), (), (HISTORY,), (HISTORY,), (levels,), (levels,), (levels,), ())
    inputs = Player._make(
        Value(tracer, name, ("batch", *w)) for name, w in widths._asdict().items()
    )
    logits = policy.logits(inputs, tracer)
    tracer.nodes.append(helper.make_node("Identity", [logits.name], ["scores"]))
    tracer.nodes.append(helper.make_node("ArgMax", ["scores"], ["level"], axis=-1, keepdims=0))
    used = {name for node in tracer.nodes for name in node.input}
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        tracer.nodes,
        "surefoot_bitrate",
        [declare(each.name, TensorProto.FLOAT, each.shape) for each in inputs if each.name in used],
        [
            declare("level", TensorProto.INT64, ["batch"]),
            declare("scores", TensorProto.FLOAT, ["batch", levels]),
        ],
        tracer.constants,
    )
    return helper.make_model(
        graph, producer_name="surefoot", ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    )
