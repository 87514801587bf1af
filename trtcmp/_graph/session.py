"""Running a graph on a CPU with ONNX Runtime."""

import os
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from trtcmp._graph.editing import retype
from trtcmp._graph.emulation import lower_nvfp4
from trtcmp._graph.layers import attentions
from trtcmp._graph.pieces import PIECE_BYTES, loop_over_queries


def open_session(model: ir.Model, folder: Path, *, optimize: bool) -> onnxruntime.InferenceSession:
    """A session that takes any shape, and takes, computes and returns FP32 for every 16-bit type.

    ONNX Runtime has no BF16 kernels and widens most FP16 ones anyway. Weights and scales keep their
    stored values, NVFP4 is emulated, and attention runs in pieces. `model` is changed, and `folder`
    holds its data file.
    Without `optimize`, weights are widened only as they are used, which is slower and takes less memory.
    """
    graph = model.graph
    retype(graph, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16), ir.DataType.FLOAT)
    lower_nvfp4(graph)
    for attention in attentions(graph):
        loop_over_queries(graph, attention, PIECE_BYTES)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised
    entries = {
        "disable_quant_qdq": "1",  # its Q/DQ rewrites corrupt FP8 attention
        "model_external_initializers_file_folder_path": str(folder.resolve()),
        "force_spinning_stop": "1",  # torch runs between calls, and needs the cores of idle threads
    }
    for key, setting in entries.items():
        options.add_session_config_entry(f"session.{key}", setting)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        options.intra_op_num_threads = int(threads)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    proto = ir.to_proto(model).SerializeToString()
    faulty = ["DivMulFusion"]  # it loses an operand that came through a Cast which changes nothing
    return onnxruntime.InferenceSession(proto, options, ["CPUExecutionProvider"], disabled_optimizers=faulty)
