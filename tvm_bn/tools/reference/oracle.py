"""Run a model in TensorFlow, as the reference for comparisons. A user's results are never computed here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import Error, cause
from ...frontend.graph.index import CONTROL, Ref
from ...frontend.graph.quiet import tf
from ..timing import median_seconds
from .adapting import adaptations, fed_name
from .file_access import Step, may_run_unasked

# From the values of the feeds to those of the fetches.
Run = Callable[..., Sequence[Any]]


class Form(NamedTuple):
    """One way to have the oracle run a model."""

    start: Callable[[], AbstractContextManager[Run]]
    # How it departs from the model as it is.
    changes: Sequence[str] = ()


class Oracle(ExitStack):
    """A reference that runs the first form to be accepted. State lasts from call to call, until it is closed."""

    def __init__(self, forms: Iterable[Form], pinned: Iterable[np.ndarray] = (), name: str = "TensorFlow") -> None:
        super().__init__()
        self._forms, self._pinned, self.name = forms, list(pinned), name
        self._run: Run | None = None
        # How the model was adapted, and why. Known after the first call.
        self.notes: list[str] = []

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        if self._run is not None:
            with _as_refusal(self.name):
                return list(map(_as_array, self._run(*inputs, *self._pinned)))
        refusals = []
        for form in self._forms:
            try:
                with _as_refusal(self.name):
                    self._run = self.enter_context(form.start())
                results = self(*inputs)
            except Error as error:
                refusals.append(error)
                self._run = None
                self.close()
                continue
            if form.changes:
                self.notes.append(f"The reference is an adapted graph: {'; '.join(form.changes)}.")
                self.notes += [f"As it is, {refusal}" for refusal in refusals[:1]]
            return results
        raise refusals[-1]

    def median_seconds(self, *inputs: np.ndarray) -> float:
        """Return the median time of a call. A form that runs in another process measures it there."""
        self(*inputs)
        if not (measure := getattr(self._run, "median_seconds", None)):
            return median_seconds(lambda: self(*inputs))
        with _as_refusal(self.name):
            return float(measure(*inputs, *self._pinned))


def _as_array(result: Any) -> np.ndarray:
    """Convert a result. A lone string comes as `bytes`, from which NumPy would cut trailing zeros."""
    result = result.numpy() if hasattr(result, "numpy") else result
    return np.asarray(result, object if isinstance(result, bytes) else None)


@contextmanager
def _as_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Error(f"{name} cannot run the graph: {cause(error)}") from error


@dataclass(frozen=True)
class Request:
    """The feeds and fetches to run in a graph. `optimized` allows TensorFlow's rewrites, which can be wrong."""

    feeds: Mapping[Ref, np.ndarray]
    fetches: Sequence[Ref]
    # Batch norms to run in training mode.
    in_training: Collection[str] = ()
    optimized: bool = False
    # Nodes to run for their effect, unless a cut has left them without inputs.
    effects: Sequence[Ref] = ()

    @property
    def step(self) -> Step:
        return Step([*self.fetches, *self.effects], dict.fromkeys(self.feeds))

    def also_running(self, refs: Iterable[Ref], graph_def: Any) -> "Request":
        present = {node.name for node in graph_def.node}
        return replace(self, effects=[Ref(ref.node, CONTROL) for ref in refs if ref.node in present])

    def forms(self, graph_def: Any) -> Iterator[Form]:
        """Yield the forms of a graph that needs no variables."""
        if self.may_run(graph_def):
            yield Form(partial(self.session, partial(_import, graph_def, None), {}))
        yield from self.adapted(graph_def)

    def may_run(self, graph_def: Any) -> bool:
        """Tell whether to try a graph unadapted. oneDNN's kernel for `_FusedBatchNormEx` alone turns NaN into zero."""
        bodies = (graph_def.node, *(function.node_def for function in graph_def.library.function))
        unfit = (node.op == "_FusedBatchNormEx" or may_run_unasked(node) for nodes in bodies for node in nodes)
        return not self.in_training and not any(unfit)

    def adapted(
        self, graph_def: Any, restore: Callable[[Any], None] | None = None, restoring: Sequence[Ref] = ()
    ) -> Iterator[Form]:
        """Yield the adapted forms. `restore` fills a session's variables, with the nodes in `restoring`."""
        renamed, targets = {ref: Ref(fed_name(ref)) for ref in self.feeds}, [*self.fetches, *self.effects, *restoring]
        graphs = adaptations(graph_def, self.feeds, targets, has_variables=bool(restore), in_training=self.in_training)
        for graph, changes in graphs:
            yield Form(partial(self.session, partial(_import, graph, restore), renamed), changes)

    @contextmanager
    def session(self, load: Callable[[Any], object], renamed: Mapping[Ref, Ref]) -> Iterator[Run]:
        def names(refs: Iterable[Ref]) -> list[str]:
            return ["{}:{}".format(*renamed.get(ref, ref)) for ref in refs]

        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = not self.optimized
        session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            with session.graph.as_default():
                load(session)
            effects = {ref.node for ref in self.effects}
            operations = [each for each in session.graph.get_operations() if each.name in effects] if effects else []
            run = session.make_callable([*names(self.fetches), *operations], names(self.feeds))
            yield (lambda *arrays: run(*arrays)[: len(self.fetches)]) if operations else run
        finally:
            session.close()


def _import(graph_def: Any, restore: Callable[[Any], None] | None, session: Any) -> None:
    # A copy, since importing fills in default attributes.
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph_def)
    tf.import_graph_def(copy, name="")
    if restore:
        restore(session)
