// Runs a model compiled by tvm_bn. This file is the same for every model: model.json describes this one.
//
// Memory:  | stack, constants | weights | table | inputs | outputs | arena |
// From the table on it is the frame of one call, and every call reuses it.

const FORMAT = "tvm_bn.wasm";
const FORMAT_VERSION = 4;
const MAX_MEMORY_BYTES = 2 ** 31;
const PAGE_BYTES = 65536;
const ALIGNMENT = 64;
// Tensors with data-dependent shapes lie in a heap after the arena. A call that finds it too small says so, and reruns.
const NO_ROOM = -1;
const FIRST_HEAP_BYTES = 2 ** 22;
const HEAP_GROWTH = 4;
// How the names of variables' ports begin, and those of the variables that random ops add. One is new for every call.
const STATE = "state:";
const INTERNAL = "random:";
const ENTROPY = "random:entropy";

export async function load(folder = ".") {
  const base = new URL(folder, import.meta.url);
  if (!base.pathname.endsWith("/")) base.pathname += "/";
  const manifest = await readManifest(new URL("model.json", base));
  const verified = (name) => readVerified(new URL(name, base), manifest.files[name]);
  const [weights, ...modules] = await Promise.all([
    verified("weights.bin"),
    ...manifest.signatures.map(({ file }) => verified(file).then((code) => WebAssembly.instantiate(code))),
  ]);
  const state = createState(manifest, weights);
  const constants = weights.subarray(0, manifest.weightBytes);
  const signatures = manifest.signatures.map((signature, n) => {
    const { exports } = modules[n].instance;
    return [signature.name, createSignature(signature, exports, place(constants, exports), state)];
  });
  return Object.freeze({
    ...signatures[0][1],
    signatures: Object.freeze(Object.fromEntries(signatures.filter(([name]) => name))),
    variables: state.variables,
    reset: state.reset,
  });
}

// Reading the folder

async function read(url, { query = "", cache }) {
  try {
    if (url.protocol === "file:" && globalThis.process?.versions?.node) {
      // Named indirectly, so that bundlers for the browser leave it alone.
      const fs = "node:fs/promises";
      return await (await import(/* webpackIgnore: true */ /* @vite-ignore */ fs)).readFile(url);
    }
    const response = await fetch(url + query, { cache });
    if (!response.ok) throw new Error(`HTTP status ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    throw new Error(`cannot read ${url}: ${cause.message}`, { cause });
  }
}

async function readManifest(url) {
  const text = new TextDecoder().decode(await read(url, { cache: "no-cache" }));
  let manifest;
  try {
    manifest = JSON.parse(text);
  } catch (cause) {
    throw new Error(`${url} is not JSON`, { cause });
  }
  if (manifest?.format !== FORMAT) throw new Error(`${url} does not describe a model compiled by tvm_bn`);
  if (!(manifest.version >= 1 && manifest.version <= FORMAT_VERSION)) {
    throw new Error(`${url} has format version ${manifest.version}, but this model.mjs reads up to ${FORMAT_VERSION}`);
  }
  if (manifest.version > 2) return manifest;
  // Formats 1 and 2 have one signature, which rewrites all of its state.
  const only = { file: "model.wasm", state: [], compared: {}, found: [], lateOutputs: {}, ...manifest };
  return { ...manifest, current: {}, signatures: [{ ...only, updates: only.state.map((_, n) => [n, false]) }] };
}

async function readVerified(url, { bytes, sha256 }) {
  // A cache may still hold the file of an earlier model under the plain name.
  const content = await read(url, { query: `?v=${sha256.slice(0, 16)}` });
  // Pages served over plain HTTP have no digests.
  const digest = await globalThis.crypto?.subtle?.digest("SHA-256", content);
  if (content.length !== bytes || (digest && hex(digest) !== sha256)) {
    throw new Error(`${url} is damaged, or belongs to another model than model.json`);
  }
  return content;
}

const hex = (buffer) => Array.from(new Uint8Array(buffer), (byte) => byte.toString(16).padStart(2, "0")).join("");

// Memory

const aligned = (bytes) => Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
const product = (shape) => shape.reduce((a, b) => a * b, 1);

function reserve(memory, bytes) {
  if (bytes > MAX_MEMORY_BYTES) {
    const [needed, limit] = [bytes, MAX_MEMORY_BYTES].map((each) => Math.ceil(each / 2 ** 20));
    throw new RangeError(`these inputs need ${needed} MiB, but a wasm model has ${limit} MiB; use a smaller batch`);
  }
  const lacking = bytes - memory.buffer.byteLength;
  if (lacking > 0) memory.grow(Math.ceil(lacking / PAGE_BYTES));
}

/** Copies the weights in. Returns their address, and that of the frame. */
function place(content, { memory, __heap_base }) {
  const weights = aligned(__heap_base.value);
  const frame = weights + aligned(content.length);
  reserve(memory, frame);
  new Uint8Array(memory.buffer).set(content, weights);
  return { weights, frame };
}

/** Makes room for a call with these sizes, and returns views of it. They last until the memory next grows. */
function layOut(manifest, sizes, memory, frame, heapBytes) {
  const ports = [...manifest.inputs, ...manifest.outputs.filter((_, n) => !(n in manifest.lateOutputs))];
  const hasHeap = manifest.found.length > 0;
  const shapes = ports.map((port) => port.shape.map((size) => evaluate(size, sizes)));
  // The table: an offset for each port and for the arena, the sizes, the arena's own size, and the status.
  const entries = ports.length + 1 + manifest.sizes.length + hasHeap + 1;
  const offsets = [aligned(entries * Int32Array.BYTES_PER_ELEMENT)];
  ports.forEach((port, n) => {
    offsets.push(offsets[n] + aligned(product(shapes[n]) * globalThis[port.array].BYTES_PER_ELEMENT));
  });
  const [arena, planned] = [frame + offsets[ports.length], evaluate(manifest.arenaBytes, sizes)];
  const room = planned + hasHeap * Math.max(0, Math.min(heapBytes, MAX_MEMORY_BYTES - arena - planned));
  reserve(memory, arena + room);
  const table = new Int32Array(memory.buffer, frame, entries);
  table.set([...offsets, ...manifest.sizes.map((name) => sizes.get(name)), ...(hasHeap ? [room] : [])]);
  const tensors = ports.map((port, n) => ({
    shape: shapes[n],
    data: new globalThis[port.array](memory.buffer, frame + offsets[n], product(shapes[n])),
  }));
  const [inputs, outputs] = [tensors.slice(0, manifest.inputs.length), tensors.slice(manifest.inputs.length)];
  return { table, inputs, outputs, sizes, arena, planned };
}

/** An entry of the arena's leading table: the end of the heap, the data-dependent dimensions, then offsets. */
const entry = (memory, { arena }, n) => Number(new BigInt64Array(memory.buffer, arena + 8 * n, 1)[0]);

/** Views of the outputs of a call that has ended, unless it failed. */
function results(manifest, memory, layout) {
  const sizes = new Map([...layout.sizes, ...manifest.found.map((name, n) => [name, entry(memory, layout, n + 1)])]);
  const failed = layout.table.at(-1);
  if (failed) {
    const values = manifest.compared[failed - 1]?.map((size) => evaluate(size, sizes));
    throw new Error(manifest.messages[failed - 1] + (values ? `: ${values.join(" is not ")}` : ""));
  }
  const passed = [...layout.outputs];
  return manifest.outputs.map((port, n) => {
    if (!(n in manifest.lateOutputs)) return passed.shift();
    const shape = port.shape.map((size) => evaluate(size, sizes));
    const start = layout.arena + entry(memory, layout, manifest.lateOutputs[n]);
    return { shape, data: new globalThis[port.array](memory.buffer, start, product(shape)) };
  });
}

// Sizes: a number, the name of a dynamic dimension, or [operator, a, b]

const OPERATORS = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "//": (a, b) => Math.floor(a / b),
  "%": (a, b) => a - b * Math.floor(a / b),
  min: Math.min,
  max: Math.max,
};

/** NaN while it depends on a name that has no value. */
function evaluate(size, sizes) {
  if (typeof size === "number") return size;
  if (typeof size === "string") return sizes.get(size) ?? NaN;
  return OPERATORS[size[0]](evaluate(size[1], sizes), evaluate(size[2], sizes));
}

// Checking inputs

const quoted = (name) => JSON.stringify(name);
const listing = (ports) => ports.map((port) => quoted(port.name)).join(", ") || "none";
const formatShape = (shape) => `[${shape.map((size) => (Number.isInteger(size) ? size : "?")).join(", ")}]`;
// Unlike instanceof, this knows the arrays of other frames and contexts.
const typeName = (value) => Object.prototype.toString.call(value).slice("[object ".length, -1);

/** One `{ shape, data }` for each input, in order. The shape is missing where the caller gave none. */
function inOrder(ports, given) {
  if (typeName(given) !== "Object") {
    throw new TypeError(`run() takes an object with the inputs ${listing(ports)}, but got ${typeName(given)}`);
  }
  const tensors = ports.map(() => null);
  const position = (name) => ports.findIndex((port) => port.name === name);
  for (const key of Object.keys(given)) {
    let n = position(key);
    if (n < 0) n = position(key.replace(/:0$/, ""));
    if (n < 0) throw new TypeError(`the model has no input ${quoted(key)}; its inputs are ${listing(ports)}`);
    if (tensors[n]) throw new TypeError(`input ${quoted(ports[n].name)} was given twice`);
    tensors[n] = asTensor(ports[n], given[key]);
  }
  if (tensors.includes(null)) {
    const missing = ports.filter((_, n) => !tensors[n]);
    throw new TypeError(`missing input ${listing(missing)}; the model takes ${listing(ports)}`);
  }
  return tensors;
}

function asTensor(port, value) {
  const { shape, data } = value?.data === undefined ? { data: value } : value;
  if (port.dtype === "string") {
    if (typeof data === "string") return asTensor(port, { shape, data: [data] });
    if (!Array.isArray(data) || !Array.from(data).every((each) => ["String", "Uint8Array"].includes(typeName(each)))) {
      throw new TypeError(`input ${quoted(port.name)} must be a flat array, each of whose elements is a string or a Uint8Array`);
    }
    // Canvas pixels come clamped.
  } else if (!ArrayBuffer.isView(data) || typeName(data).replace("Clamped", "") !== port.array) {
    throw new TypeError(`input ${quoted(port.name)} (${port.dtype}) must be ${port.array}, but is ${typeName(data)}`);
  }
  if (shape !== undefined && !(Array.isArray(shape) && shape.every((size) => Number.isInteger(size) && size >= 0))) {
    throw new TypeError(`the shape of input ${quoted(port.name)} must be an array of whole numbers`);
  }
  return { shape, data };
}

/** The values of the dynamic dimensions, after checking every shape and length. */
function bindSizes(ports, tensors) {
  const sizes = new Map();
  const known = (port) => port.shape.map((size) => evaluate(size, sizes));
  const bind = (size, value) => {
    if (typeof size === "string" && !sizes.has(size) && Number.isInteger(value)) sizes.set(size, value);
  };
  ports.forEach((port, n) => tensors[n].shape?.forEach((actual, axis) => bind(port.shape[axis], actual)));
  ports.forEach((port, n) => {
    const open = port.shape.filter((size) => Number.isNaN(evaluate(size, sizes)));
    if (open.length === 1) bind(open[0], tensors[n].data.length / product(known(port).filter(Number.isInteger)));
  });
  ports.forEach((port, n) => checkShape(port.name, known(port), tensors[n]));
  return sizes;
}

function checkShape(name, expected, { shape, data }) {
  const refuse = (problem) => {
    throw new RangeError(`input ${quoted(name)} must have shape ${formatShape(expected)}, but ${problem}`);
  };
  if (shape && String(shape) !== String(expected)) refuse(`has ${formatShape(shape)}`);
  if (expected.includes(NaN)) refuse(`its ${data.length} elements do not settle that; check them, or give a shape`);
  if (data.length !== product(expected)) refuse(`has ${data.length} elements instead of ${product(expected)}`);
}

// Strings: to the code each is a span of a pool of bytes, with its start in the high half and its length in the low

/** Replaces the strings at these positions by their spans, and appends their pool. */
function packStrings(tensors, positions) {
  const [encoder, parts] = [new TextEncoder(), []];
  let size = 0;
  function span(string) {
    parts.push([typeof string === "string" ? encoder.encode(string) : string, size]);
    const [bytes, start] = parts.at(-1);
    size += bytes.length;
    return (BigInt(start) << 32n) + BigInt(bytes.length);
  }
  for (const n of positions) tensors[n] = { ...tensors[n], data: BigInt64Array.from(tensors[n].data, span) };
  const pool = new Uint8Array(size);
  for (const [bytes, start] of parts) pool.set(bytes, start);
  tensors.push({ data: pool });
}

function unpackString(pool, span) {
  const [start, length] = [Number(span >> 32n), Number(span & 0xffffffffn)];
  const bytes = pool.slice(start, start + length);
  const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  return text.includes("\ufffd") && String(new TextEncoder().encode(text)) !== String(bytes) ? bytes : text;
}

// The model

/** The ports of a signature's variables, which are its last inputs, under the variables' own names. */
function variablesOf({ inputs, state }) {
  return inputs.slice(inputs.length - state.length).map((port) => ({ ...port, name: port.name.slice(STATE.length) }));
}

/** The variables, which all signatures share. Their initial values, and any that were saved, lie among the weights. */
function createState({ signatures, current }, weights) {
  function stored({ shape, array }, offset) {
    const data = new globalThis[array](product(shape));
    new Uint8Array(data.buffer).set(weights.subarray(offset, offset + data.byteLength));
    return data;
  }
  const [ports, initial, changed] = [new Map(), new Map(), new Map()];
  for (const signature of signatures) {
    variablesOf(signature).forEach((port, n) => {
      ports.set(port.name, port);
      initial.set(port.name, stored(port, signature.state[n]));
    });
  }
  for (const [name, offset] of Object.entries(current)) changed.set(name, stored(ports.get(name), offset));
  weights = null;

  const names = [...ports.keys()].filter((name) => !name.startsWith(INTERNAL));
  const value = (name) => changed.get(name) ?? initial.get(name);
  function portOf(name) {
    if (!names.includes(name)) throw new TypeError(`the model has no variable ${quoted(name)}`);
    return ports.get(name);
  }
  return {
    operand: ({ name, shape }) => ({ shape, data: name === ENTROPY ? crypto.getRandomValues(value(name)) : value(name) }),
    reset: () => changed.clear(),
    write: (name, { data }) => changed.set(name, data.slice()),
    writeRows(name, indices, { shape: [, width], data }) {
      if (!changed.has(name)) changed.set(name, initial.get(name).slice());
      const whole = changed.get(name);
      indices.data.forEach((row, n) => whole.set(data.subarray(n * width, (n + 1) * width), Number(row) * width));
    },
    variables: Object.freeze({
      keys: () => [...names],
      get: (name) => ({ shape: [...portOf(name).shape], data: value(name).slice() }),
      set(name, given) {
        const port = portOf(name);
        const tensor = asTensor(port, given);
        checkShape(name, port.shape, tensor);
        changed.set(name, globalThis[port.array].from(tensor.data));
      },
    }),
  };
}

function createSignature(manifest, { run, memory }, { weights, frame }, state) {
  // The last call's, which the next is likely to share.
  let layout = null;
  // The last inputs are variables, and the last outputs are their changes: whole values, or indices and rows.
  const variables = variablesOf(manifest);
  const { stringInputs = [], stringOutputs = [] } = manifest;
  const changed = manifest.updates.reduce((count, [, byRows]) => count + 1 + byRows, 0);
  const seen = (ports, hidden, strings) =>
    ports
      .slice(0, ports.length - hidden - (strings.length > 0))
      .map((port, n) => (strings.includes(n) ? { ...port, dtype: "string" } : port));
  const given = seen(manifest.inputs, variables.length, stringInputs);
  const returned = seen(manifest.outputs, changed, stringOutputs);
  let heapBytes = FIRST_HEAP_BYTES;

  function call(tensors) {
    const key = tensors.map(({ shape, data }) => (shape ? `${data.length}[${shape}]` : data.length)).join();
    if (layout?.key !== key) {
      layout = { key, ...layOut(manifest, bindSizes(manifest.inputs, tensors), memory, frame, heapBytes) };
    }
    tensors.forEach(({ data }, n) => {
      layout.inputs[n].data.set(manifest.inputs[n].dtype === "bool" ? data.map(Boolean) : data);
    });
    run(weights, frame);
    if (layout.table.at(-1) !== NO_ROOM) return results(manifest, memory, layout);
    const [end, { arena, planned }] = [entry(memory, layout, 0), layout];
    layout = null;
    reserve(memory, arena + end);
    heapBytes = HEAP_GROWTH * (end - planned);
    return call(tensors);
  }

  return Object.freeze({
    inputs: given.map(spec),
    outputs: returned.map(spec),
    run(inputs = {}) {
      const tensors = inOrder(given, inputs);
      if (stringInputs.length) packStrings(tensors, stringInputs);
      const outputs = call([...tensors, ...variables.map(state.operand)]);
      const changes = outputs.splice(outputs.length - changed);
      const [pool] = outputs.splice(returned.length);
      for (const [n, byRows] of manifest.updates) {
        if (byRows) state.writeRows(variables[n].name, changes.shift(), changes.shift());
        else state.write(variables[n].name, changes.shift());
      }
      return outputs.map(({ shape, data }, n) => ({
        shape: [...shape],
        data: stringOutputs.includes(n) ? Array.from(data, (span) => unpackString(pool.data, span)) : data.slice(),
      }));
    },
  });
}

function spec({ name, shape, dtype }) {
  return { name, shape: shape.map((size) => (typeof size === "number" ? size : null)), dtype };
}
