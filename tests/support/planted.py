"""Engines that are right but for one realistic bug each. `planted:NAME` is a backend for `graph-ops conform`."""

from types import SimpleNamespace

import numpy as np

from graph_ops.testing.interpreter import opset_of, pooling_attributes
from graph_ops.testing.reference import run_node

ENGINES = {}


def engine(run):
    def prepare(model, device):
        (node,) = model.graph.node
        attributes = pooling_attributes(node)
        if node.op_type == "RoiAlign" and opset_of(model.opset_import) < 16:
            attributes["coordinate_transformation_mode"] = "output_half_pixel"
        return SimpleNamespace(run=lambda inputs: run(node.op_type, attributes, inputs)[: len(node.output)])

    return SimpleNamespace(prepare=prepare)


def planted(run):
    ENGINES[run.__name__] = engine(run)
    return ENGINES[run.__name__]


def zeroed(op, attributes, inputs, where):
    results = run_node(op, attributes, inputs)
    results[0][where] = 0
    return results


right = engine(run_node)


@planted
def zeros_from_8_channels(op, attributes, inputs):
    return zeroed(op, attributes, inputs, inputs[0].shape[1] >= 8)


@planted
def skips_the_channels_past_the_last_block_of_16(op, attributes, inputs):
    return zeroed(op, attributes, inputs, np.s_[:, inputs[0].shape[1] // 16 * 16 or inputs[0].shape[1] :])


@planted
def zeros_from_kernel_7(op, attributes, inputs):
    return zeroed(op, attributes, inputs, max(attributes.get("kernel_shape", [1])) >= 7)


@planted
def caps_kernels_at_9_taps(op, attributes, inputs):
    return zeroed(op, attributes, inputs, max(attributes.get("kernel_shape", [1])) > 9)


@planted
def repeats_the_second_of_a_batch(op, attributes, inputs):
    results = run_node(op, attributes, inputs)
    results[0][2:] = results[0][1:2]
    return results


@planted
def loses_the_column_after_a_tile_of_32(op, attributes, inputs):
    return zeroed(op, attributes, inputs, np.s_[..., 32:33])


@planted
def float64_in_float32(op, attributes, inputs):
    x = inputs[0].astype(np.float32).astype(np.float64) if inputs[0].dtype == np.float64 else inputs[0]
    return run_node(op, attributes, [x, *inputs[1:]])


def running_sum(dtype):
    def run(op, attributes, inputs):
        x = inputs[0]
        if op != "GlobalAveragePool" or x.dtype != dtype:
            return run_node(op, attributes, inputs)
        rows = x.reshape(*x.shape[:2], -1)
        return [
            (np.cumsum(rows, 2, dtype)[..., -1] / rows.shape[2])
            .astype(dtype)
            .reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        ]

    return run


@planted
def sums_halves_in_half(*case):
    return running_sum(np.float16)(*case)


@planted
def one_float32_accumulator(*case):
    return running_sum(np.float32)(*case)


@planted
def overwrites_its_input(op, attributes, inputs):
    results = [result.copy() for result in run_node(op, attributes, inputs)]
    inputs[0].flat[:1] = 7
    return results


@planted
def raises_on_every_case(op, attributes, inputs):
    raise IndexError("index 3 is out of bounds")


@planted
def raises_on_an_empty_batch(op, attributes, inputs):
    return run_node(op, attributes, inputs) if inputs[0][0] is not None else []


@planted
def maximum_off_by_one_bit(op, attributes, inputs):
    y, *indices = run_node(op, attributes, inputs)
    return [
        np.where(np.isfinite(y), np.nextafter(y, 0), y) if op == "MaxPool" and y.dtype == np.float32 else y,
        *indices,
    ]


@planted
def maximum_starts_from_zero(op, attributes, inputs):
    y, *indices = run_node(op, attributes, inputs)
    return [np.maximum(y, y.dtype.type(0)) if op == "MaxPool" and any(attributes.get("pads", [])) else y, *indices]


@planted
def indices_restart_in_each_plane(op, attributes, inputs):
    y, *indices = run_node(op, attributes, inputs)
    return [y, *(index % np.prod(inputs[0].shape[2:]) for index in indices)]


@planted
def always_counts_padding(op, attributes, inputs):
    return run_node(op, attributes | {"count_include_pad": 1}, inputs)


@planted
def reciprocal_of_12_bits(op, attributes, inputs):
    y, *indices = run_node(op, attributes, inputs)
    return [y * np.float32(1 + 2**-13) if op == "AveragePool" and y.dtype == np.float32 else y, *indices]


def changed(op_type, change):
    return lambda op, given, inputs: run_node(op, given | change(given) if op == op_type else given, inputs)


ENGINES |= {
    name: engine(changed(*bug))
    for name, bug in {
        "always_shifts_by_half_a_pixel": ("RoiAlign", lambda _: {"coordinate_transformation_mode": "half_pixel"}),
        "takes_two_samples_by_default": ("RoiAlign", lambda given: {"sampling_ratio": given["sampling_ratio"] or 2}),
        "averages_in_max_mode": ("RoiAlign", lambda _: {"mode": "avg"}),
        "does_not_divide_alpha_by_size": ("LRN", lambda given: {"alpha": given["alpha"] * given["size"]}),
        "fixes_beta_at_three_quarters": ("LRN", lambda _: {"beta": 0.75}),
    }.items()
}


@planted
def clips_boxes_to_the_image(op, attributes, inputs):
    return run_node(op, attributes, [inputs[0], inputs[1].clip(0), inputs[2]] if op == "RoiAlign" else inputs)


@planted
def samples_only_the_first_image(op, attributes, inputs):
    return run_node(op, attributes, [*inputs[:2], 0 * inputs[2]] if op == "RoiAlign" else inputs)


@planted
def centres_even_windows_as_pytorch_does(op, attributes, inputs):
    return (
        [run_node(op, attributes, [inputs[0][:, ::-1]])[0][:, ::-1]]
        if op == "LRN"
        else run_node(op, attributes, inputs)
    )


def _refuse(*case):
    raise NotImplementedError("no pooling yet")


def _no_lp(op, attributes, inputs):
    if "Lp" in op:
        raise NotImplementedError("no Lp")
    return zeroed(op, attributes, inputs, inputs[0].dtype.name == "bfloat16")


refuses_everything, modest = engine(_refuse), engine(_no_lp)
modest.unsupported = ["bfloat16"]


def nudged(y):
    return np.where(np.isfinite(y), y + 1, y).astype(y.dtype)


@planted
def maximum_is_off_under_storage_order(op, attributes, inputs):
    y, *indices = run_node(op, attributes, inputs)
    return [nudged(y) if attributes.get("storage_order") else y, *indices]
