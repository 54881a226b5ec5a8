// Written by tvm_bn.

/** Elements in row-major order. */
export interface Tensor<Data> {
  shape: number[];
  data: Data;
}

/** A string of an output comes as bytes only if it is not valid UTF-8. */
export type Strings = (string | Uint8Array)[];

/** A bare array will do wherever its length settles the shape. */
export type Input<Data> = Data | { readonly shape: readonly number[]; readonly data: Data };

export interface TensorSpec {
  readonly name: string;
  /** `null` stands for a dynamic dimension. */
  readonly shape: readonly (number | null)[];
  readonly dtype: string;
}

export interface Signature<Given, Returned> {
  readonly inputs: readonly TensorSpec[];
  readonly outputs: readonly TensorSpec[];
  /** Runs on the calling thread. The results are the caller's to keep. */
  run(inputs: Given): Returned;
}

/** The variables that the model keeps between runs, by name. */
export interface Variables {
  keys(): string[];
  /** Returns a copy. */
  get(name: string): Tensor<ArrayBufferView>;
  set(name: string, value: Input<ArrayBufferView>): void;
}

/** The model itself runs its first signature. */
export interface Model extends Signature<Inputs, Outputs> {
  readonly signatures: Signatures;
  readonly variables: Variables;
  /** Gives the variables that the model keeps between runs their initial values. */
  reset(): void;
}

/** Load the model from the folder of this module, or from another: a URL, absolute or relative to this module. */
export function load(folder?: string | URL): Promise<Model>;

export interface Inputs {
  /** float32(?, 2, 2, 3) */
  "x0": Input<Float32Array>;
}

export type Outputs = [
  /** float32(?, 2, 2, 3) */
  Tensor<Float32Array>,
];

export interface Signatures {
}
