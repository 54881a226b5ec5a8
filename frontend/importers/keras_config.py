"""Check that a Keras file names only known layers, arithmetic, and whatever the user has registered.

Keras resolves an object by its class name, its registered name or its module, according to its version and the file's
format. So each of the three must be harmless by itself.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..graph import schema

# The families whose members only compute. Layers that open files or wrap foreign code belong to others.
_FAMILIES = re.compile(
    r"""(tf_)?keras\.src\.(
        activations | applications | constraints | dtype_policies | initializers | losses | metrics | mixed_precision
        | ops | optimizers | quantizers | regularizers
        | engine\.(base_layer|functional|input_layer|sequential|training) | models\.(functional|model|sequential)
        | legacy\.layers | random\.seed_generator
        | layers\.(
            activations? | attention | convolutional | layer | locally_connected | merging | normalization | pooling
            | regularization | reshaping | rnn
            | core\.(activation|dense|einsum_dense|embedding|identity|input_layer|lambda_layer|masking
                     |reversible_embedding|ternary_dense|wrapper)
            | preprocessing\.(category_encoding|discretization|image_preprocessing|mel_spectrogram|normalization
                              |pipeline|rescaling|stft_spectrogram
                              |hashed_crossing|hashing|integer_lookup|string_lookup|text_vectorization)
        )
    )(\.\w+)*""",
    re.VERBOSE,
)
_PUBLIC_MODULES = re.compile(
    r"(tf_)?keras(\.(activations|applications|constraints|dtype_policies|initializers|layers|losses|metrics"
    r"|mixed_precision|models|ops|optimizers|quantizers|random|regularizers)(\.\w+)*)?"
    # Keras 2's own EfficientNet takes an initialiser from here.
    r"|tensorflow\.python\.ops\.init_ops(_v2)?"
)
_TENSOR_MODULES = re.compile(
    r"tensorflow\.python\.(ops\.(gen_)?(array|bitwise|clip|image|linalg|manip|math|nn|sort|special_math|tensor_getitem"
    r"|weak_tensor)[\w.]*|framework\.tensor_conversion)"
)
# How Keras writes plain values.
_VALUES = (
    *("TensorShape", "TypeSpec", "__bytes__", "__ellipsis__", "__keras_tensor__"),
    *("__numpy__", "__slice__", "__tensor__", "__tuple__"),
)
# Layers of Keras 2 that call the TensorFlow symbol that they name.
_CALLERS = ("TFOpLambda", "SlicingOpLambda")
_CALLERS_HOME = re.compile(r"(tf_)?keras\.src\.layers\.core\.tf_op_layer")


def unknown_code(config: Any, keras: Any) -> str | None:
    """Describe the first thing in a model's configuration that is not known to be harmless."""
    vocabulary = _Vocabulary(keras)
    return next(filter(None, map(vocabulary.objection, objects(config))), None)


def objects(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in a configuration, apart from the settings for training, which are not loaded."""
    pending = [config]
    while pending:
        entry = pending.pop()
        if isinstance(entry, list):
            pending += entry
        elif isinstance(entry, dict):
            yield entry
            pending += [value for key, value in entry.items() if entry is not config or key != "compile_config"]


class _Vocabulary:
    def __init__(self, keras: Any) -> None:
        self._keras = keras
        modules = (module for name, module in list(sys.modules.items()) if name.startswith(f"{keras.__name__}."))
        self._classes = {
            name
            for module in modules
            for name, member in list(vars(module).items())
            if inspect.isclass(member) and _FAMILIES.fullmatch(member.__module__)
        }
        self._classes |= {"BatchNormalizationV1", "BatchNormalizationV2", *_VALUES, *_CALLERS}

    def objection(self, entry: dict[str, Any]) -> str | None:
        is_bytecode = any(value == "lambda" for key, value in entry.items() if key.endswith("_type"))
        if is_bytecode or entry.get("class_name") == "__lambda__":
            return "a Python lambda"
        if "class_name" not in entry:
            return None
        kind, config = str(entry["class_name"]), entry.get("config")
        module, alias = (entry.get(key) and str(entry[key]) for key in ("module", "registered_name"))
        if kind == "function":
            is_known = self._is_function(str(config), module) and alias in (None, kind, config)
            return None if is_known or self._registered(str(config)) else f"the function {config!r}"
        registered = alias and self._registered(alias)
        if module and not registered and not _is_keras_module(module):
            return f"the class {kind!r} of module {module!r}"
        if not (kind in self._classes or self._registered(kind) or getattr(registered, "__name__", None) == kind):
            return f"the class {kind!r}, which is neither a known layer nor registered"
        if alias and not registered and alias.rpartition(">")[2] != kind:
            return f"the class {alias!r}, which is not registered"
        return _unknown_call(kind, config if isinstance(config, dict) else {})

    def _registered(self, name: str) -> Any:
        return self._keras.utils.get_registered_object(name)

    def _is_function(self, name: str, module: str | None) -> bool:
        """Return whether a function is known. Activations, losses and metrics are written without their module."""
        if module != "builtins":
            homes = [module] if module and _is_keras_module(module) else []
        elif self._keras.__name__ == "keras" and any(
            key.endswith(f">{name}") for key in self._keras.utils.get_custom_objects()
        ):
            # Up to 3.6, Keras left out the package of a registered function.
            return True
        else:
            homes = ["keras.activations", "keras.losses", "keras.metrics"]
        modules = (sys.modules.get(f"{self._keras.__name__}.{home.partition('.')[2]}") for home in homes)
        found = (getattr(each, name, None) for each in modules if name not in ("get", "serialize", "deserialize"))
        return any(inspect.isfunction(each) and _is_arithmetic(each.__module__) for each in found)


def _is_keras_module(name: str) -> bool:
    """Return whether a module is an allowed part of Keras, with or without `src`, which early Keras 2 lacked."""
    package, _, rest = name.partition(".")
    path = f"{package}.src.{rest.removeprefix('src.')}"
    return bool(_PUBLIC_MODULES.fullmatch(name) or _FAMILIES.fullmatch(path) or _CALLERS_HOME.fullmatch(path))


def _is_arithmetic(module: str) -> bool:
    return bool(re.fullmatch(r"(tf_)?keras\.src\.(activations|losses|metrics|ops)(\.\w+)*", module))


def _unknown_call(kind: str, settings: dict[str, Any]) -> str | None:
    if kind == "Lambda" and isinstance(settings.get("function"), list):
        return "a Python lambda"
    if isinstance(settings.get("vocabulary"), str):
        return f"a layer that names the vocabulary file {settings['vocabulary']!r}"
    if kind in _CALLERS:
        from tensorflow.python.util.tf_export import get_symbol_from_name

        name = str(settings.get("function"))
        home = getattr(get_symbol_from_name(name), "__module__", "")
        is_pure = "raw_ops." not in name or _is_pure(name.rpartition(".")[2])
        return None if is_pure and _TENSOR_MODULES.fullmatch(home) else f"a call to tf.{name}"
    if kind == "TensorFlowOpLayer":
        op = str(node.get("op")) if isinstance(node := settings.get("node_def"), dict) else "?"
        return None if _is_pure(op) else f"the op {op}, which may have side effects"
    return None


def _is_pure(op: str) -> bool:
    """Return whether an op only computes on numbers. Some that read files or call Python are not marked stateful."""
    if (definition := schema.definition(op)) is None or definition.is_stateful:
        return False
    fixed = {schema.dtype_name(each.type) for each in (*definition.input_arg, *definition.output_arg) if each.type}
    calls = any("func" in attr.type or attr.name in ("token", "memory_region_name") for attr in definition.attr)
    return not calls and fixed.isdisjoint(("string", "resource", "variant"))
