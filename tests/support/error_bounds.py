"""Compute error bounds: how far each element of a result may lie from TensorFlow's.

Most ops have one right answer, to the bit. The rest may round otherwise than TensorFlow does. So TensorFlow runs the
graph again with noise added to just those, and an element's error bound is how far that moves it. It is zero where only
exact ops lead to it, and follows its own size, not that of its neighbours.
"""

import functools
import re

import ml_dtypes
import numpy as np
from tolerances import TOLERANCES, Expected

from tvm_bn.frontend.graph.index import Ref
from tvm_bn.frontend.graph.quiet import tf
from tvm_bn.frontend.graph.schema import COMPLEX_PARTS, argument_dtypes, declares, definition, output_dtypes
from tvm_bn.tools.reference.oracle import Oracle, Request

# Their error follows their result.
POINTWISE = {
    *("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Inv", "Pow", "Erf", "Erfc", "Xlogy", "Xlog1py"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Atan2", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Sigmoid", "Softplus", "Softsign", "Softmax", "Prod", "Cumprod", "L2Loss", "EuclideanNorm", "LRN"),
    *("SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad", "SigmoidGrad", "SoftplusGrad", "SoftsignGrad", "EluGrad"),
    *("ComplexAbs", "Angle", "AudioSpectrogram"),
    *("SegmentProd", "UnsortedSegmentProd"),
    *(f"Stateless{kind}Normal{version}" for kind in ("Random", "Truncated") for version in ("", "V2")),
}
# Sums of products. Their error follows the same sum over absolute values.
LINEAR = {
    *("Sum", "Mean", "AddN", "Cumsum", "BiasAddGrad", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
    *("Einsum", "AvgPool", "AvgPool3D", "AvgPoolGrad", "AvgPool3DGrad", "ResizeArea", "ScaleAndTranslate"),
    *("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "Conv3D", "Conv3DBackpropInputV2"),
    *("Conv3DBackpropFilterV2", "DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput"),
    "DepthwiseConv2dNativeBackpropFilter",
    *("SegmentSum", "SegmentMean", "UnsortedSegmentSum", "SparseTensorDenseMatMul"),
    *(f"SparseSegment{kind}{count}" for kind in ("Sum", "Mean", "SqrtN") for count in ("", "WithNumSegments")),
}
# Terms cancel within them, so their error follows the usual size of their operands. So does that of any batch norm.
CANCELLING = {
    *("Elu", "Selu", "SeluGrad", "TanhGrad", "LogSoftmax", "LRNGrad", "Range", "ResizeBilinear", "ResizeBicubic"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
    *("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"),
}
# Their error follows the usual size of their result, in which every operand has a share.
MIXING = {"FFT", "IFFT", "RFFT", "IRFFT", "Mfcc"}
# Exact, except that the sign of a zero depends on where in a vector TensorFlow meets it.
EITHER_ZERO = {"Maximum", "Minimum", "Relu", "Relu6", "Max", "Min", "MaxPool", "MaxPoolV2", "MaxPool3D", "Xdivy"}


def expected_with_bounds(graph_def, feeds, outputs, trials=2):
    """Return tensorFlow's results. Each of the `trials` is a run with some noise, and one with its opposite."""
    feeds = {Ref.parse(name): np.asarray(x) for name, x in feeds.items()}
    with Oracle(Request(feeds, list(map(Ref.parse, outputs))).forms(graph_def)) as oracle:
        results = oracle(*feeds.values())
    noise = _Noise()
    noisy, renamed = noise.inserted_into(graph_def)
    error_bounds = [np.zeros(each.shape) for each in results]
    if renamed:
        fetches = [renamed.get(ref, ref) for ref in map(Ref.parse, outputs)]
        with Oracle(Request(feeds, fetches).forms(noisy)) as oracle:
            for noise.trial in range(2 * trials):
                for error_bound, result, moved in zip(error_bounds, results, oracle(*feeds.values()), strict=True):
                    np.maximum(error_bound, 2 * _distance(result, moved), out=error_bound)
    return list(map(Expected.of, results, error_bounds))


def _distance(first, second):
    a, b = first.astype(np.longdouble), second.astype(np.longdouble)
    with np.errstate(all="ignore"):
        return np.where(
            (a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        )


def _usual(x):
    x = np.abs(x.astype("float64"))
    return x[np.isfinite(x)].mean() if np.isfinite(x).any() else 0


class _Noise:
    trial = 0

    def __init__(self):
        # It owns the Python functions that the nodes name.
        self._graph = tf.Graph()

    def inserted_into(self, graph_def):
        """Return a copy of the graph, and the tensors in it that replace the original's."""
        noisy, renamed = tf.compat.v1.GraphDef(), {}
        noisy.CopyFrom(graph_def)
        has_inexact_functions = any(self._kind(node) for each in noisy.library.function for node in each.node_def)
        added = []
        for node in graph_def.node:
            calls = any(value.HasField("func") or value.list.func for value in node.attr.values())
            # A function is not looked into: the noise goes on all that comes out of it.
            is_result = calls or node.op == "TensorListStack"
            kind = "cancelling" if is_result and has_inexact_functions else self._kind(node)
            for port, dtype in enumerate(output_dtypes(node) if kind else ()):
                # TensorFlow leaves a batch norm's last output undefined.
                if COMPLEX_PARTS.get(dtype, dtype) in TOLERANCES and not ("BatchNorm" in node.op and port == 5):
                    added += self._nodes(node, port, dtype, kind, seed=len(added))
                    renamed[Ref(node.name, port)] = Ref(added[-1].name)
        for node in (*noisy.node, *added):
            own = node.op == "PyFunc"
            node.input[own:] = [str(renamed.get(ref, ref)) for ref in map(Ref.parse, node.input[own:])]
        noisy.node.extend(added)
        return noisy, renamed

    @staticmethod
    def _kind(node):
        # The second is the result of `tf.nn.batch_normalization`.
        if "BatchNorm" in node.op or re.search(r"batchnorm(_\d+)?/add_1$", node.name) or node.op in CANCELLING:
            return "cancelling"
        # A complex result's error is shared between its parts.
        if node.op in MIXING or (declares(node, COMPLEX_PARTS) and node.op in {*LINEAR, "Exp", "RealDiv", "Div"}):
            return "mixing"
        kinds = {"pointwise": POINTWISE, "linear": LINEAR, "zero": EITHER_ZERO}
        return next((kind for kind, ops in kinds.items() if node.op in ops), None)

    def _nodes(self, node, port, dtype, kind, seed):
        name, nodes = f"{node.name}/noise_{port}", []
        dtypes = [each for argument in definition(node.op).input_arg for each in argument_dtypes(node, argument)]
        floats = {n: each for n, each in enumerate(dtypes) if each in TOLERANCES}
        operands = [(node.input[n], each) for n, each in floats.items()] if kind == "cancelling" else []
        if kind == "linear":
            bound = tf.compat.v1.NodeDef(name=f"{name}/bound", op=node.op, input=node.input, attr=node.attr)
            for n, each in floats.items():
                nodes.append(tf.compat.v1.NodeDef(name=f"{name}/abs_{n}", op="Abs", input=[node.input[n]]))
                nodes[-1].attr["T"].type, bound.input[n] = tf.as_dtype(each).as_datatype_enum, nodes[-1].name
            nodes.append(bound)
            operands = [(bound.name, dtype)]
        inputs, types = zip((f"{node.name}:{port}", dtype), *operands, strict=True)
        with self._graph.as_default():
            function = functools.partial(self._perturbed, node.op, kind, seed)
            call = tf.numpy_function(function, list(map(tf.compat.v1.placeholder, types)), dtype).op.node_def
        return [*nodes, tf.compat.v1.NodeDef(name=name, op=call.op, input=inputs, attr=call.attr)]

    def _perturbed(self, op, kind, seed, y, *operands):
        if np.iscomplexobj(y):
            parts = self._perturbed(op, kind, seed, np.stack([np.real(y), np.imag(y)], -1))
            return parts.view(y.dtype)[..., 0]
        y, generator = np.asarray(y), np.random.default_rng([seed, self.trial // 2])
        noise = generator.uniform(0.5, 1, y.shape) * generator.choice([-1, 1], y.shape) * (-1) ** self.trial
        if kind == "zero":
            return np.where(y == 0, np.copysign(0, noise), y).astype(y.dtype)
        size, limits = np.abs(y.astype("float64")), ml_dtypes.finfo(y.dtype)
        with np.errstate(all="ignore"):
            if kind == "linear":
                # Winograd's method shares rounding errors between neighbours.
                bound = operands[0].astype("float64") + _usual(operands[0]) * op.startswith("Conv2D")
                size += bound / (8 if y.itemsize > 2 else 1)
            elif kind in ("cancelling", "mixing"):
                size += _usual(y) + max(map(_usual, operands), default=0) + (op in ("Elu", "Selu", "LogSoftmax"))
            # TensorFlow flushes subnormal numbers to zero, except those of float16.
            least = 4 * float(limits.smallest_subnormal if y.dtype == "float16" else limits.smallest_normal)
            error = TOLERANCES[y.dtype.name] * size + least
            if self.trial >= 4 and self.trial & 2:
                # Where the error dwarfs the result, what follows may move most when the noise is small.
                error = np.minimum(error, np.abs(y.astype("float64")))
            return np.where(np.isfinite(y), y + noise * error, y).astype(y.dtype)
