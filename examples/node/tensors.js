// Tensors' bytes, as tensor.proto lays them out.

const CHUNK_BYTES = 1 << 20;

function elementBytes(dtype) {
  return dtype === "DATA_TYPE_BOOL" ? 1 : Number(dtype.match(/\d+$/)[0]) / 8;
}

export class Tensor {
  constructor(spec, bytes) {
    this.spec = spec;
    this.bytes = bytes;
  }

  get values() {
    const [type, size] = this.#floatType();
    const length = this.bytes.length / size;
    return Float64Array.from({ length }, (_, i) => this.bytes[`read${type}LE`](i * size));
  }

  set values(values) {
    const [type, size] = this.#floatType();
    values.forEach((value, i) => this.bytes[`write${type}LE`](value, i * size));
  }

  #floatType() {
    if (this.spec.dtype === "DATA_TYPE_FLOAT64") return ["Double", 8];
    if (this.spec.dtype === "DATA_TYPE_FLOAT32") return ["Float", 4];
    throw new Error(`tensor ${JSON.stringify(this.spec.name)} is not float32 or float64`);
  }
}

export function correctionSpecs(specs) {
  return specs
    .filter((spec) => spec.kind === "TENSOR_KIND_TRAINABLE")
    .map((spec) => (spec.dtype === "DATA_TYPE_FLOAT64" ? spec : { ...spec, dtype: "DATA_TYPE_FLOAT32" }));
}

export function byteLength(spec) {
  return spec.shape.reduce((product, size) => product * size, elementBytes(spec.dtype));
}

// Cuts a stream's bytes into one Map of tensors for each list of specs.
export function split(bytes, ...lists) {
  const expected = lists.flat().reduce((sum, spec) => sum + byteLength(spec), 0);
  if (bytes.length !== expected) throw new Error(`got ${bytes.length} bytes, not ${expected}`);
  let offset = 0;
  const take = (spec) => new Tensor(spec, bytes.subarray(offset, (offset += byteLength(spec))));
  return lists.map((specs) => new Map(specs.map((spec) => [spec.name, take(spec)])));
}

// The messages that follow an upload's header.
export function* chunksAndClosing(tensors) {
  let totalBytes = 0;
  for (const { bytes } of tensors) {
    for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
      yield { chunk: bytes.subarray(start, start + CHUNK_BYTES) };
    }
    totalBytes += bytes.length;
  }
  yield { closing: { totalBytes } };
}
