"""For each stock operator that ONNX export accepts, the inputs and attributes to try it with.

A row gives operators, a list of input shapes, and lists of values for attributes. The test draws
from their product. None leaves an attribute unstated.
"""

from typing import NamedTuple

import numpy as np


class Drawn(NamedTuple):
    """An input whose values are not just any numbers."""

    shape: tuple
    low: float
    high: float
    dtype: str = "float32"
    whole: bool = False

    def draw(self, random):
        values = random.uniform(self.low, self.high, self.shape)
        return (np.floor(values) if self.whole else values).astype(self.dtype)


def positive(*shape):
    return Drawn(shape, 0.2, 2)


def whole(shape, low=-2, high=3, dtype="float32"):
    return Drawn(shape, low, high, dtype, whole=True)


class Row:
    def __init__(self, ops, inputs, free=(), **attributes):
        """`free` has the axes that may be dynamic, for all inputs whose rank is the first's."""
        self.ops, self.inputs, self.free, self.attributes = ops.split(), inputs, free, attributes


LINE, MATRIX, CUBE, IMAGE, VOLUME = (5,), (3, 4), (2, 4, 7), (2, 4, 7, 6), (2, 2, 5, 6, 5)
RANKS = [[LINE], [MATRIX], [CUBE], [IMAGE]]
FLAG = [None, False, True]
PAIRS = [[whole(MATRIX), whole(MATRIX)], [whole(IMAGE), whole(IMAGE)]]
BROADCASTS = [*PAIRS, [whole(IMAGE), whole((4, 1, 1))], [whole((3, 1)), whole((1, 4))]]
STATES = [(4,), (4,), (4,), positive(4)]
BOXES = Drawn((3, 5), [0, 0, 0, 3, 3], [2, 3, 3, 6, 6], whole=True)
PLANE = (2, 3)

ROWS = [
    Row("abs ceil floor round sign negative square exp erf sin cos tan arctan tanh", RANKS),
    Row("relu sigmoid softsign _npx_relu _npx_sigmoid zeros_like ones_like logical_not", RANKS),
    Row("_copy identity BlockGrad MakeLoss make_loss Flatten shape_array size_array", RANKS),
    Row(
        "_contrib_div_sqrt_dim _contrib_round_ste _contrib_sign_ste _contrib_gradientmultiplier",
        RANKS[3:],
    ),
    Row("sinh cosh trunc fix _np_copy _npi_exp _npi_tanh", RANKS[3:]),
    Row("_npi_mean", RANKS[2:], axis=[1, (0, -1)], keepdims=FLAG),
    Row("pick", [[(3, 3), whole((3,), -4, 6)]], axis=[None, 0], keepdims=FLAG, mode=[None, "wrap"]),
    Row(
        "_image_to_tensor", [[whole(shape, 0, 256, "uint8")] for shape in ((5, 4, 3), (2, 5, 4, 3))]
    ),
    Row(
        "_image_normalize",
        [[(3, 5, 4)], [(2, 3, 5, 4)]],
        mean=[(0.5,), (0.1, 0.2, 0.3)],
        std=[(2.0,), (0.5, 1.5, 2.5)],
    ),
    Row(
        "_contrib_MultiBoxPrior",
        [[IMAGE]],
        PLANE,
        sizes=[None, (0.2, 0.5)],
        ratios=[None, (1.0, 2.0, 0.5)],
        steps=[None, (0.1, 0.2)],
        offsets=[None, (0.1, 0.9)],
        clip=FLAG,
    ),
    Row("log log2 log10 sqrt _npi_sqrt rsqrt reciprocal", [[positive(*MATRIX)]]),
    Row("arcsin arccos", [[Drawn(MATRIX, -1, 1)]]),
    Row("Dropout", RANKS, p=[None, 0.2], axes=[None, (0,)]),
    Row("Cast amp_cast", RANKS, dtype=["float16", "float64", "int32"]),
    Row(
        "amp_multicast", [[MATRIX, Drawn(LINE, 0, 1, "float16")]], num_outputs=[2], cast_narrow=FLAG
    ),
    Row("clip", RANKS, a_min=[-1, 0], a_max=[0.5, 6]),
    Row("hard_sigmoid", RANKS, alpha=[None, 0.7], beta=[None, 0.1]),
    Row("Activation", RANKS, act_type=["relu", "sigmoid", "softrelu", "softsign", "tanh"]),
    Row("LeakyReLU", RANKS, act_type=[None, "elu", "gelu", "selu", "rrelu"], slope=[None, 0.1]),
    Row(
        "LeakyReLU",
        [[(2, 4, 4, 4), (4,)], [IMAGE, (4,)], [IMAGE, (1,)], [MATRIX, (4,)], [CUBE, (4,)]],
        act_type=["prelu"],
    ),
    Row("elemwise_add elemwise_sub elemwise_mul _maximum _minimum", PAIRS),
    Row("_equal _not_equal _greater _greater_equal _lesser _lesser_equal", PAIRS),
    Row("_identity_with_attr_like_rhs", PAIRS),
    Row(
        "broadcast_add broadcast_sub broadcast_mul broadcast_maximum broadcast_minimum", BROADCASTS
    ),
    Row("broadcast_equal broadcast_not_equal broadcast_greater broadcast_lesser", BROADCASTS),
    Row("broadcast_greater_equal broadcast_lesser_equal broadcast_logical_and", BROADCASTS),
    Row("broadcast_logical_or broadcast_logical_xor", BROADCASTS),
    Row("_npi_add _npi_subtract _npi_multiply", BROADCASTS),
    Row("elemwise_div broadcast_div _npi_true_divide broadcast_mod", [[MATRIX, MATRIX]]),
    Row("_power broadcast_power", [[positive(*MATRIX), MATRIX]]),
    Row(
        "_plus_scalar _minus_scalar _rminus_scalar _mul_scalar _div_scalar", RANKS, scalar=[-2, 0.3]
    ),
    Row("_rdiv_scalar _maximum_scalar _minimum_scalar", RANKS, scalar=[None, -2, 0.3]),
    Row("_npi_add_scalar _npi_subtract_scalar _npi_rsubtract_scalar", RANKS, scalar=[-2, 0.3]),
    Row("_npi_multiply_scalar _npi_true_divide_scalar", RANKS, scalar=[-2, 0.3]),
    Row("_power_scalar _rpower_scalar", [[positive(*MATRIX)]], scalar=[2, 0.3]),
    Row("_equal_scalar _not_equal_scalar _greater_scalar", [[whole(IMAGE)]], scalar=[1, -0.5]),
    Row("_greater_equal_scalar _lesser_scalar _lesser_equal_scalar", [[whole(IMAGE)]], scalar=[1]),
    Row("add_n", [[MATRIX] * 3], num_args=[3]),
    Row("where", [[whole(CUBE), CUBE, CUBE], [whole((3,)), (3, 3), (3, 3)]]),
    Row(
        "sum sum_axis mean prod max min",
        RANKS[1:],
        axis=[None, (), 0, -1, (0, 1)],
        keepdims=FLAG,
        exclude=FLAG,
    ),
    Row("norm", RANKS[1:], ord=[None, 1], axis=[None, 0, -1, (0, 1)], keepdims=FLAG),
    Row("argmax argmin", [[whole(MATRIX)], [IMAGE]], axis=[0, 1, -1], keepdims=FLAG),
    Row("sort argsort", RANKS, axis=[None, 0], is_ascend=FLAG),
    Row(
        "topk",
        RANKS,
        axis=[None, 0],
        k=[None, 2],
        ret_typ=[None, "value", "both"],
        is_ascend=FLAG,
        dtype=[None, "int32"],
    ),
    Row("softmax log_softmax softmin", RANKS, axis=[None, 0, -1], temperature=[None, 2]),
    Row("softmax", [[CUBE, whole((2, 4), 1, 8, "int32")]], use_length=[True]),
    Row("SoftmaxOutput", RANKS[1:], multi_output=[None, True]),
    Row("SoftmaxOutput", RANKS[1:], preserve_shape=[True]),
    Row("SoftmaxActivation", RANKS[2:], mode=[None, "channel"]),
    Row(
        "LinearRegressionOutput MAERegressionOutput LogisticRegressionOutput SVMOutput", [[MATRIX]]
    ),
    Row("FullyConnected", RANKS[1:], num_hidden=[3], no_bias=FLAG, flatten=FLAG),
    *(
        Row(
            "Convolution Deconvolution",
            [[shape]],
            free=range(2, len(shape)),
            kernel=[(1,) * n, (3, 2, 2)[:n]],
            stride=[None, (), (2, 1, 2)[:n]],
            pad=[None, (0,) * n, (1, 0, 0)[:n]],
            dilate=[None, (2, 1)[:n] if n < 3 else None],
            num_filter=[4],
            num_group=[None, 2],
            no_bias=FLAG,
            layout=[None, layout],
        )
        for n, shape, layout in ((1, CUBE, "NCW"), (2, IMAGE, "NCHW"), (3, VOLUME, "NCDHW"))
    ),
    Row(
        "Deconvolution",
        [[IMAGE]],
        kernel=[(3, 3), (4, 3)],
        stride=[(2, 2)],
        adj=[None, (1, 0)],
        target_shape=[None, (14, 11)],
        num_filter=[2],
    ),
    *(
        Row(
            "Pooling",
            [[shape]],
            free=range(2, len(shape)),
            kernel=[(2,) * n, (3, 2, 3)[:n]],
            stride=[None, (2,) * n, (2, 1, 2)[:n]],
            pad=[None, (1,) * n],
            pool_type=[kind],
            p_value=[1, 2, 3] if kind == "lp" else [None],
            pooling_convention=[None, "full"],
            count_include_pad=FLAG,
        )
        for n, shape in enumerate((CUBE, IMAGE, VOLUME), 1)
        for kind in (None, "avg", "sum", "lp")
    ),
    Row(
        "Pooling", RANKS[2:], global_pool=[True], pool_type=[None, "avg", "sum", "lp"], p_value=[2]
    ),
    Row(  # The last window lies beyond the input.
        "Pooling",
        [[CUBE]],
        kernel=[2],
        stride=[2],
        pad=[1],
        pool_type=[None, "avg"],
        pooling_convention=["full"],
        count_include_pad=[False],
    ),
    Row("Pooling", [[IMAGE]], kernel=[(2, 3)], layout=["NHWC"], global_pool=FLAG),
    Row(
        "_contrib_AdaptiveAvgPooling2D", [[IMAGE]], PLANE, output_size=[None, 1, 3, (2, 4), (9, 1)]
    ),
    Row(
        "BatchNorm",
        [[shape, *STATES] for shape in (MATRIX, (2, 4, 4), (2, 4, 3, 4))],
        fix_gamma=FLAG,
        axis=[None, -1],
        eps=[None, 0.1],
        use_global_stats=FLAG,
    ),
    Row("_contrib_BatchNormWithReLU", [[IMAGE, *STATES]], fix_gamma=FLAG),
    Row("_contrib_SyncBatchNorm", [[IMAGE, *STATES]], fix_gamma=FLAG, key=["any"]),
    Row("InstanceNorm", RANKS[2:], eps=[None, 0.1]),
    Row("LayerNorm", RANKS[1:], axis=[None, 0, 1], eps=[None, 0.1]),
    Row("GroupNorm", [[IMAGE]], PLANE, num_groups=[None, 2], eps=[None, 0.1]),
    Row("L2Normalization", RANKS[2:], mode=[None, "channel", "spatial"], eps=[None, 0.5]),
    Row(
        "LRN", [[IMAGE]], PLANE, nsize=[3, 5], alpha=[None, 0.5], beta=[None, 0.5], knorm=[None, 1]
    ),
    Row("UpSampling", [[IMAGE]], PLANE, scale=[1, 2, 3, 7], sample_type=["nearest"], num_args=[1]),
    Row(
        "UpSampling",
        [[(1, 2, 6, 4), (1, 2, 3, 2)]],
        scale=[2],
        sample_type=["nearest"],
        num_args=[2],
        multi_input_mode=[None, "sum"],
    ),
    Row(
        "UpSampling",
        [[IMAGE]],
        PLANE,
        scale=[2, 3],
        sample_type=["bilinear"],
        num_args=[2],
        num_filter=[4],
    ),
    Row(
        "_contrib_BilinearResize2D", [[IMAGE]], PLANE, height=[1, 11], width=[4], align_corners=FLAG
    ),
    Row(
        "_contrib_BilinearResize2D",
        [[IMAGE]],
        PLANE,
        scale_height=[2, 0.7],
        scale_width=[1.5],
        mode=[None, "odd_scale", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"],
        align_corners=FLAG,
    ),
    Row("_contrib_BilinearResize2D", [[IMAGE, (2, 1, 9, 4)]], PLANE, mode=["like"]),
    Row(
        "Crop",
        [[IMAGE]],
        PLANE,
        num_args=[1],
        h_w=[(3, 4)],
        offset=[None, (1, 2)],
        center_crop=FLAG,
    ),
    Row(
        "Crop",
        [[IMAGE, (2, 1, 4, 3)]],
        PLANE,
        num_args=[2],
        offset=[None, (1, 2)],
        center_crop=FLAG,
    ),
    Row(
        "Pad",
        [[IMAGE]],
        PLANE,
        mode=["constant", "edge", "reflect"],
        pad_width=[(0, 0, 0, 0, 1, 2, 0, 3)],
        constant_value=[None, -1.5],
    ),
    Row("Pad", [[VOLUME]], mode=["edge", "reflect"], pad_width=[(0, 0, 0, 0, 1, 2, 0, 3, 1, 1)]),
    Row("depth_to_space", [[(2, 8, 3, 2)]], PLANE, block_size=[2]),
    Row("space_to_depth", [[(2, 3, 4, 6)]], PLANE, block_size=[2]),
    Row(
        "Reshape",
        [[IMAGE]],
        PLANE,
        shape=[(0, -1), (-3, -2), (0, -4, 2, -1, 0, 0), (0, 0, -3), (0, -4, -1, 2, -2), (-1, 0, 0)],
    ),
    Row("Reshape", [[IMAGE]], PLANE, shape=[(-1, 0), (-2, -3), (-3, 0, 0)], reverse=[True]),
    Row("_np_reshape _npx_reshape", [[IMAGE]], newshape=[(-1, 6), (4, 84)]),
    Row("reshape_like", [[IMAGE, (8, 42)], [(2, 12), (2, 3, 4)]]),
    Row("reshape_like", [[(2, 6, 5), (9, 2, 3)]], lhs_begin=[1], lhs_end=[-1], rhs_begin=[1, -2]),
    Row("transpose _np_transpose", [[CUBE]], axes=[None, (1, 0, 2), (2, 0, 1)]),
    Row("SwapAxis", RANKS[1:], dim1=[None, 1], dim2=[None, 1, -1]),
    Row("expand_dims", RANKS, axis=[0, 1, -1]),
    Row("squeeze _np_squeeze", [[(3, 1, 4, 1)]], axis=[None, 1, -1, (1, 3)]),
    Row("Concat", PAIRS, num_args=[2], dim=[None, 0, -1]),
    Row("_npi_concatenate", PAIRS, num_args=[2], axis=[None, 1, -1]),
    Row("_rnn_param_concat", [[LINE, (3,)]], num_args=[2], dim=[0]),
    Row("stack", PAIRS, num_args=[2], axis=[None, 1, -1]),
    Row("SliceChannel", [[(4, 4, 4)]], num_outputs=[1, 2, 4], axis=[None, 0, -1]),
    Row("SliceChannel", [[(4, 4, 4)]], num_outputs=[4], axis=[None, -1], squeeze_axis=[True]),
    Row("_split_v2", [[IMAGE]], indices=[(0, 1, 3)], axis=[None, -1]),
    Row("_split_v2", [[IMAGE]], indices=[()], sections=[4], squeeze_axis=FLAG),
    Row(
        "slice",
        RANKS[1:],
        begin=[(0, 1), (None, -3)],
        end=[(2, None), (None, -1)],
        step=[None, (1, 2)],
    ),
    Row("slice", RANKS[1:], begin=[(None, None), (None, 2)], end=[(None, None)], step=[(None, -1)]),
    Row("slice_axis", RANKS[1:], axis=[1, -1], begin=[0, -3], end=["None", -1]),
    Row("slice_like", [[IMAGE, (2, 3, 4, 5)]], PLANE, axes=[None, (2, 3), (-1,)]),
    Row("reverse", RANKS[1:], axis=[0, 1, (0, 1)]),
    Row("tile", RANKS[:3], reps=[2, (2, 1), (1, 2, 1, 3)]),
    Row("repeat", RANKS, repeats=[1, 3], axis=[None, 0, -1]),
    Row("broadcast_to", [[(2, 1, 3, 1)]], shape=[(0, 4, 0, 2), (2, 1, 3, 5)]),
    Row("broadcast_axis", [[(2, 1, 3, 1)]], axis=[(1, 3)], size=[(4, 2)]),
    Row("broadcast_like", [[(2, 4, 1, 1), IMAGE]]),
    Row("broadcast_like", [[(2, 1, 3), IMAGE]], lhs_axes=[(1,)], rhs_axes=[(2,), (-1,)]),
    Row("take", [[CUBE, whole((3, 2), -9, 9)]], axis=[None, 1, -1], mode=[None, "wrap"]),
    Row("Embedding", [[whole(MATRIX, -1, 7)]], input_dim=[6], output_dim=[3]),
    Row("one_hot", [[whole(MATRIX, -1, 5)]], depth=[4], on_value=[None, 3], off_value=[None, -1]),
    Row("gather_nd", [[CUBE, whole((2, 3), 0, 2)], [CUBE, whole((2, 3, 2), 0, 2)]]),
    Row("dot", [[(4, 4), (4, 4)], [(4, 3, 4), (4, 2, 4)]], transpose_a=FLAG, transpose_b=FLAG),
    Row("dot", [[LINE, LINE]]),
    Row("batch_dot", [[(2, 4, 4)] * 2, [(2, 3, 4, 4)] * 2], transpose_a=FLAG, transpose_b=FLAG),
    Row("_linalg_gemm2", [[(2, 4, 4)] * 2], transpose_a=FLAG, transpose_b=FLAG, alpha=[None, 2]),
    Row("_zeros _ones", [[]], shape=[(2, 3), 4], dtype=[None, "int32"]),
    Row("_full", [[]], shape=[(2, 3)], value=[2.5]),
    Row("_arange", [[]], start=[3], stop=[None, 9], step=[None, 0.5], repeat=[None, 2]),
    Row("_contrib_arange_like", RANKS, axis=[None, 0, -1], start=[None, 2], step=[None, 0.5]),
    Row(
        "SequenceMask",
        [[(5, 5, 3), whole((5,), 1, 6)]],
        use_sequence_length=[True],
        axis=[None, 1],
        value=[None, -1],
    ),
    Row("SequenceMask SequenceReverse", [[CUBE]]),
    Row("SequenceReverse", [[(5, 2, 3), whole((2,), 1, 6)]], use_sequence_length=[True]),
    Row(
        "RNN",
        [[CUBE]],
        state_size=[3],
        num_layers=[1, 2],
        mode=["lstm", "gru", "rnn_tanh", "rnn_relu"],
        bidirectional=FLAG,
        state_outputs=FLAG,
    ),
    Row("_contrib_interleaved_matmul_selfatt_qk", [[(5, 2, 12)]], heads=[1, 2]),
    Row("_contrib_interleaved_matmul_selfatt_valatt", [[(5, 2, 12), (4, 5, 5)]], heads=[2]),
    Row("ROIPooling", [[IMAGE, BOXES]], pooled_size=[(2, 2), (1, 3)], spatial_scale=[1, 0.5]),
    Row(
        "_contrib_ROIAlign",
        [[IMAGE, BOXES]],
        pooled_size=[(2, 2), (1, 3)],
        spatial_scale=[1, 0.5],
        sample_ratio=[None, 2],
    ),
    Row(
        "_contrib_box_decode",
        [[(2, 5, 4), positive(1, 5, 4)]],
        std0=[None, 0.1],
        clip=[None, 0.5],
        format=[None, "corner"],
    ),
    Row(
        "_contrib_box_nms",
        [[Drawn((2, 30, 6), [-1, 0, 0, 0, 1, 1], [3, 4, 3, 3, 6, 6], whole=True)]],
        id_index=[0],
        overlap_thresh=[0.31],
        background_id=[None, 1],
        in_format=["center"],
        out_format=["center"],
    ),
    Row(
        "_contrib_box_nms",
        [[Drawn(shape, [0, 0, 0, 0, 1, 1], [3, 1, 2, 2, 5, 5])] for shape in ((2, 30, 6), (30, 6))],
        overlap_thresh=[None, 0.3],
        valid_thresh=[None, 0.2],
        topk=[None, 12],
        id_index=[None, 0],
        force_suppress=FLAG,
    ),
]
RANDOM = ["_random_normal", "_random_uniform", "_random_uniform_like", "_sample_multinomial"]
"""Accepted too, though no values can be compared."""
