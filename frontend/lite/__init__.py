"""Translate a `.tflite` file to a GraphDef, so that it shares the converters of TensorFlow's ops."""

from ..ops import quantized_values  # noqa: F401  (it defines the ops that quantise)
from . import arrays, control, detection, layers, mediapipe, recurrent  # noqa: F401  (this registers their operators)
