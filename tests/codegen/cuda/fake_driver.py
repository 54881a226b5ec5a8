"""A mock of `libcuda.so.1`, so that the real bindings, NVRTC and the generated CUDA C all run without a GPU.

Device memory is host memory, and kernels run in `emulator.h`. Streams are as lazy as CUDA allows: work waits until
something depends on it, so a missing dependency gives a wrong result.
"""

import ctypes
import functools
import inspect
import re
import subprocess
import tempfile
from collections import defaultdict, deque
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

from tvm_bn.runtime import allocation

OUT_OF_MEMORY, NO_DEVICE, INVALID_VALUE, INVALID_CONTEXT, NOT_SUPPORTED = 2, 100, 1, 201, 801
# TVM's own CUDA runtime loads only beside a driver that has these too. We must call none of them.
LINKED_BY_TVM = ["cuDeviceGetName", "cuFuncSetAttribute", "cuGetErrorName", "cuGetErrorString", "cuLaunchKernelEx"]
LINKED_BY_TVM += ["cuTensorMapEncodeTiled"]
TRACING = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
POISON = 0xFF
MEMORY_BYTES = 1 << 30
Handle, Result, IntResult = c_uint64, POINTER(c_uint64), POINTER(c_int)


class KernelNode(ctypes.Structure):
    _fields_ = (("function", Handle), ("sizes", c_uint * 7), ("arguments", Result), ("extra", Handle))


class Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in ("barriers", "sectors", "loaded_bytes", "bank_conflicts", "races")]


class Failure(Exception):
    pass


def shared_library(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", *options, "-x", "c++", "-", "-o", path]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert not done.returncode, done.stderr[:3000]
        return ctypes.CDLL(str(path))


@functools.cache
def emulated(source, traces=False):
    """For each kernel of CUDA C: its name, its entry point, the sizes of its parameters, and its `Counters`."""
    kernels = "".join(re.findall(r'(?s)(?:// Tensor cores|extern "C" __global__).*', source))
    kernels = re.sub(r"__shared__ alignas\(", "SHARED(", kernels)
    found = re.findall(r"__global__ void (?:__launch_bounds__\([\d, ]+\) )?(\w+)\((.*)\) \{\n((?:.+\n)*?)\}\n", kernels)
    entries = "".join(
        f'extern "C" int run_{name}(uint blocks, uint x, uint y, void** arguments) {{'
        f"return emulator::launch({name}, {int('_sync' in body)}, blocks, x, y, arguments); }}\n"
        for name, _, body in found
    )
    header = Path(__file__).with_name("emulator.h")
    tracing = ["-include", header.with_name("access_trace.h"), *TRACING] * traces
    library = shared_library(kernels + entries, "-include", header, "-fsanitize=alignment", "-Wl,-Bsymbolic", *tracing)
    library.latest_counters.restype = POINTER(Counters)

    def sizes(parameters):
        return [8 if re.search(r"\*|int64_t", each) else 4 for each in parameters.split(",")]

    return {name: (name, library[f"run_{name}"], sizes(each), library.latest_counters()) for name, each, _ in found}


class FakeDriver:
    """Its methods are the driver's functions, with their C types as annotations."""

    # Without one, the library reports that there is no device.
    active = None
    version = 13000

    def __init__(self):
        self.sources, self.allocations, self.launches, self.waits = {}, {}, [], 0
        # With `traces`, which is slow, kernels count their memory accesses. `counters` has each one's latest launch.
        self.traces, self.counters = False, {}
        self._streams, self._contexts, self._objects = defaultdict(deque), [], {}

    def recording(self, compile_source):
        """`compile_source`, which now also fills `sources`."""

        def recorded(source, arch):
            self.sources[code := compile_source(source, arch)] = source
            return code

        return recorded

    def enqueue(self, stream, work):
        self._streams[stream or 1].append(work)

    def drain(self, stream, until=None):
        queue = self._streams[stream or 1]
        while queue and (until is None or until in queue):
            queue.popleft()()

    def _new(self, result, value):
        result[0] = len(self._objects) + 100
        self._objects[result[0]] = value

    def _require(self, condition, status=INVALID_VALUE):
        if not self._contexts or not condition:
            raise Failure(status if self._contexts else INVALID_CONTEXT)

    def _copy(self, destination, source, size, stream):
        self._require(size)
        self.enqueue(stream, lambda: ctypes.memmove(destination, source, size))

    def cuInit(self, flags: c_uint):
        pass

    def cuDriverGetVersion(self, version: IntResult):
        version[0] = self.version

    def cuGetExportTable(self, table: c_void_p, identifier: c_void_p):
        """NVRTC asks for the driver's cache of compiled code."""
        return INVALID_VALUE

    def cuDeviceGet(self, device: IntResult, ordinal: c_int):
        device[0] = ordinal

    def cuDeviceGetAttribute(self, value: IntResult, attribute: c_int, device: c_int):
        value[0] = {16: 132, 75: 9, 76: 0}[attribute]

    def cuDevicePrimaryCtxRetain(self, context: Result, device: c_int):
        context[0] = device + 1

    def cuCtxPushCurrent(self, context: Handle):
        self._contexts.append(context)

    def cuCtxPopCurrent(self, context: Result):
        context[0] = self._contexts.pop()

    def cuCtxGetCurrent(self, context: Result):
        context[0] = self._contexts[-1] if self._contexts else 0

    def cuCtxGetDevice(self, device: IntResult):
        device[0] = self._contexts[-1] - 1

    def cuCtxSynchronize(self):
        for stream in list(self._streams):
            self.cuStreamSynchronize(stream)

    def cuStreamSynchronize(self, stream: Handle):
        self._require(True)
        self.waits += 1
        self.drain(stream)

    def cuEventCreate(self, event: Result, flags: c_uint):
        self._new(event, None)

    def cuEventRecord(self, event: Handle, stream: Handle):
        self.enqueue(stream, marker := lambda: None)
        self._objects[event] = stream, marker

    def cuStreamWaitEvent(self, stream: Handle, event: Handle, flags: c_uint):
        self.enqueue(stream, functools.partial(self.drain, *self._objects[event]))

    def cuEventDestroy(self, event: Handle):
        self._objects[event] = None

    def cuMemPoolCreate(self, memory_pool: Result, properties: c_void_p):
        self._new(memory_pool, None)

    def cuMemPoolSetAttribute(self, memory_pool: Handle, attribute: c_int, value: c_void_p):
        pass

    def cuMemAllocFromPoolAsync(self, address: Result, size: c_size_t, memory_pool: Handle, stream: Handle):
        self._require(size < MEMORY_BYTES, OUT_OF_MEMORY)
        (block := allocation.aligned_bytes(size)).fill(POISON)
        address[0] = block.ctypes.data
        self.allocations[address[0]] = block

    def cuMemFreeAsync(self, address: Handle, stream: Handle):
        """At once if the stream is idle, which is the worst case for any other stream that still uses the memory."""
        self._require(address in self.allocations)
        block = self._objects[address] = self.allocations.pop(address)
        self.enqueue(stream, lambda: block.fill(POISON)) if self._streams[stream] else block.fill(POISON)

    def cuMemcpyHtoDAsync(self, destination: Handle, source: Handle, size: c_size_t, stream: Handle):
        self._copy(destination, ctypes.string_at(source, size), size, stream)

    def cuMemcpyDtoHAsync(self, destination: Handle, source: Handle, size: c_size_t, stream: Handle):
        self._copy(destination, source, size, stream)

    def cuMemcpyDtoDAsync(self, destination: Handle, source: Handle, size: c_size_t, stream: Handle):
        self._copy(destination, source, size, stream)

    def cuModuleLoadData(self, module: Result, image: c_void_p):
        """Machine code cannot run here, so `sources` must tell what each image was compiled from."""
        known = (source for code, source in self.sources.items() if _starts_with(image, code))
        self._new(module, emulated(next(known), self.traces))

    def cuModuleUnload(self, module: Handle):
        self._objects[module] = None

    def cuModuleGetFunction(self, function: Result, module: Handle, name: c_char_p):
        self._new(function, self._objects[module][name.decode()])

    def cuLaunchKernel(
        self,
        function: Handle,
        blocks: c_uint,
        blocks_y: c_uint,
        blocks_z: c_uint,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        arguments: Result,
        extra: Handle,
    ):
        self.launches.append(stream)
        self.enqueue(stream, self._kernel(function, blocks, blocks_y, blocks_z, x, y, z, arguments, extra))

    def cuGraphCreate(self, graph: Result, flags: c_uint):
        self._new(graph, [])

    def cuGraphAddKernelNode(
        self, node: Result, graph: Handle, before: Result, count: c_size_t, launch: POINTER(KernelNode)
    ):
        """Only a chain is valid here, since kernels that do not depend on each other could run in any order."""
        chain, launch = self._objects[graph], launch[0]
        self._require([self._objects[each] for each in before[:count]] == chain[-1:])
        chain.append(self._kernel(launch.function, *launch.sizes[:6], launch.arguments, launch.extra))
        self._new(node, chain[-1])

    def cuGraphInstantiateWithFlags(self, executable: Result, graph: Handle, flags: Handle):
        self._new(executable, list(self._objects[graph]))

    def cuGraphDestroy(self, graph: Handle):
        self._objects[graph] = None

    def cuGraphExecDestroy(self, executable: Handle):
        self._objects[executable] = None

    def cuGraphLaunch(self, executable: Handle, stream: Handle):
        self.launches.append(stream)
        for work in self._objects[executable]:
            self.enqueue(stream, work)

    def _kernel(self, function, blocks, blocks_y, blocks_z, x, y, z, arguments, extra):
        self._require(blocks and 0 < x * y <= 1024 and (blocks_y, blocks_z, z, extra) == (1, 1, 1, 0))
        name, run, sizes, counters = self._objects[function]
        values = [ctypes.create_string_buffer(ctypes.string_at(arguments[n], size)) for n, size in enumerate(sizes)]

        def work():
            if status := run(blocks, x, y, (c_void_p * len(values))(*map(ctypes.addressof, values))):
                raise Failure(status)
            self.counters[name] = Counters.from_buffer_copy(counters[0])

        return work


def _starts_with(address, content):
    pieces = (content[start : start + 64] for start in range(0, len(content), 64))
    return all(ctypes.string_at(address + 64 * n, len(piece)) == piece for n, piece in enumerate(pieces))


def _callback(method):
    def call(*arguments):
        try:
            return method(FakeDriver.active, *arguments) or 0 if FakeDriver.active else NO_DEVICE
        except Failure as failure:
            return failure.args[0]
        except Exception:
            return INVALID_VALUE

    types = [parameter.annotation for parameter in list(inspect.signature(method).parameters.values())[1:]]
    return ctypes.CFUNCTYPE(c_int, *types)(call)


@functools.cache
def install():
    """Load a library that is named like the driver, and forwards to the active `FakeDriver`."""
    callbacks = {name: _callback(method) for name, method in vars(FakeDriver).items() if name.startswith("cu")}
    parameters, arguments = ", ".join(f"long a{n}" for n in range(11)), ", ".join(f"a{n}" for n in range(11))
    addresses = {name: ctypes.cast(callback, c_void_p).value for name, callback in callbacks.items()}
    exports = "".join(
        f"int {name}({parameters}) {{ return ((int (*)({parameters})){address})({arguments}); }}\n"
        for name, address in addresses.items()
    )
    exports += "".join(f"int {name}() {{ return {NOT_SUPPORTED}; }}\n" for name in LINKED_BY_TVM)
    lookups = "".join(f'if (!strcmp(name, "{name}")) *found = (void*){name};\n' for name in callbacks)
    finder = f"int cuGetProcAddress_v2(const char* name, void** found) {{ *found = 0; {lookups} return 0; }}"
    source = f'#include <string.h>\nextern "C" {{ {exports} {finder} }}'
    return shared_library(source, "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"), callbacks
