// A site's side of aggregation.proto.

import { randomUUID } from "node:crypto";
import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

import { Tensor, byteLength, chunksAndClosing, correctionSpecs, split } from "./tensors.js";

const { AggregationService } = grpc.loadPackageDefinition(
  protoLoader.loadSync("fedscaffold/v1/aggregation.proto", {
    includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
    longs: Number,
    enums: String,
    defaults: true,
    oneofs: true,
  }),
).fedscaffold.v1;

const RETRIED = [grpc.status.UNAVAILABLE, grpc.status.DEADLINE_EXCEEDED, grpc.status.CANCELLED];
const OUTAGE_MS = 600_000;
const LOOPBACK = /^(localhost|127\.\d+\.\d+\.\d+|\[::1\]):\d+$/;

async function retrying(attempt) {
  let since;
  for (let pause = 100; ; pause = Math.min(2 * pause, 5000)) {
    try {
      return await attempt();
    } catch (error) {
      if (!RETRIED.includes(error.code) || Date.now() - since > OUTAGE_MS) throw error;
      if (since === undefined) console.warn(`${error.message}; retrying`);
      since ??= Date.now();
      await sleep(pause * (0.5 + Math.random() / 2));
    }
  }
}

function channelCredentials(address, token, tls) {
  if (tls) {
    const pem = (text) => (text ? Buffer.from(text) : null);
    return grpc.credentials.createSsl(pem(tls.ca), pem(tls.key), pem(tls.certificate));
  }
  if (token && !LOOPBACK.test(address)) throw new Error(`a token for ${address} needs TLS`);
  return grpc.credentials.createInsecure();
}

export class Client {
  #stub;
  #metadata = new grpc.Metadata();
  #me;
  #specs;
  #heartbeat;

  // It takes the fields of a file from `fedscaffold member invite`.
  constructor({ address, job, name, token, tls }) {
    const [first] = address.split(",");
    this.#stub = new AggregationService(first, channelCredentials(first, token, tls), {
      "grpc.keepalive_time_ms": 30_000,
      "grpc.keepalive_permit_without_calls": 1,
      "grpc.max_reconnect_backoff_ms": 5000,
      "grpc.enable_http_proxy": LOOPBACK.test(first) ? 0 : 1,
    });
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
    // Once a newer process enrolls with this name, the service refuses this one, and it stops.
    this.#me = { job: { name: job, process: randomUUID() }, member: name };
  }

  // Yields each round to train. `evaluate` gets the final weights.
  async *rounds({ examples, evaluate }) {
    try {
      const enrolled = await retrying(() => this.#call("Enroll", { examples }));
      this.#me.job.instance = enrolled.instance;
      this.#specs = enrolled.manifest.tensors;
      for (;;) {
        const { header, bytes } = await retrying(() => this.#fetchRound());
        this.#beatEvery(header.heartbeatSeconds);
        if (header.task === "TASK_DONE") return;
        if (header.task === "TASK_TRAIN") yield this.#round(header, bytes);
        if (header.task === "TASK_EVALUATE") {
          const result = { ...evaluate(...split(bytes, this.#specs)), model: header.model };
          await retrying(() => this.#call("SubmitEvaluation", result));
        }
      }
    } finally {
      clearInterval(this.#heartbeat);
      this.#stub.close();
    }
  }

  #round({ ticket, corrected, configJson }, bytes) {
    const trainable = correctionSpecs(this.#specs);
    const [weights, correction] = split(bytes, this.#specs, corrected ? trainable : []);
    for (const spec of corrected ? [] : trainable) {
      correction.set(spec.name, new Tensor(spec, Buffer.alloc(byteLength(spec))));
    }
    const uploaded = [...weights.values()].filter(({ spec }) => spec.kind !== "TENSOR_KIND_FROZEN");
    return {
      number: ticket.round,
      config: JSON.parse(configJson || "{}"),
      weights,
      correction,
      // Sends `weights` as they now are.
      submit: ({ lrSum, examples, metrics }) => {
        const header = { ticket, lrSum: { values: [lrSum] }, examples, metrics };
        return retrying(() => this.#submitUpdate(header, uploaded));
      },
      fail: (reason) => this.#call("ReportFailure", { ticket, reason }),
    };
  }

  #call(method, fields) {
    const options = { deadline: Date.now() + 60_000 };
    return new Promise((resolve, reject) => {
      this.#stub[method]({ ...this.#me, ...fields }, this.#metadata, options, (error, reply) =>
        error ? reject(error) : resolve(reply),
      );
    });
  }

  // A download that ends with any status but OK rejects, so no part of one is used.
  #fetchRound() {
    return new Promise((resolve, reject) => {
      const request = { ...this.#me, waitSeconds: 30, evaluates: true };
      const messages = [];
      this.#stub
        .FetchRound(request, this.#metadata)
        .on("data", (message) => messages.push(message))
        .on("error", reject)
        .on("end", () => {
          const [first, ...rest] = messages;
          resolve({ header: first?.header, bytes: Buffer.concat(rest.map(({ chunk }) => chunk)) });
        });
    });
  }

  #submitUpdate(header, tensors) {
    return new Promise((resolve, reject) => {
      const messages = Readable.from(chunksAndClosing(tensors));
      // The answer may come before the upload has ended.
      const call = this.#stub.SubmitUpdate(this.#metadata, (error, reply) => {
        messages.destroy();
        if (error) reject(error);
        else resolve(reply.status);
      });
      call.write({ header: { ...this.#me, ...header, tensors: tensors.map(({ spec }) => spec) } });
      messages.pipe(call);
    });
  }

  // A heartbeat that fails is not repeated: the next is due soon, and the next call reports why.
  #beatEvery(seconds) {
    clearInterval(this.#heartbeat);
    this.#heartbeat = setInterval(() => this.#call("Heartbeat").catch(() => {}), seconds * 1000);
  }
}
