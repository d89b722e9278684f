// node site.js INVITATION DATA
//
// Fits the job's tensor "w" to this site's data by least squares. DATA is a JSON file with
// "features", a list of rows, and "targets". The job's config may set "steps" and "learning_rate".

import { readFileSync } from "node:fs";
import { setImmediate as letTimersRun } from "node:timers/promises";

import { Client } from "./client.js";

function readJson(path) {
  const text = new TextDecoder().decode(readFileSync(path));
  try {
    return JSON.parse(text);
  } catch {
    // The parser's own message would quote the file, which holds a token or private data.
    throw new Error(`${path} is not JSON`);
  }
}

function residuals({ features, targets }, w) {
  if (features.some((row) => row.length !== w.length)) {
    throw new Error(`each row of features needs ${w.length} values, as "w" has`);
  }
  return features.map((row, i) => row.reduce((sum, x, j) => sum + x * w[j], -targets[i]));
}

function loss(data, w) {
  return residuals(data, w).reduce((sum, r) => sum + r * r, 0) / (2 * data.targets.length);
}

function gradient(data, w) {
  const r = residuals(data, w);
  return w.map((_, j) => data.features.reduce((sum, row, i) => sum + row[j] * r[i], 0) / r.length);
}

async function train(round, data) {
  const { steps = 10, learning_rate: rate = 0.1 } = round.config;
  const tensor = round.weights.get("w");
  if (!tensor) throw new Error('the job has no tensor "w"');
  const correction = round.correction.get("w").values;
  let w = tensor.values;
  for (let step = 0; step < steps; step++) {
    const g = gradient(data, w);
    w = w.map((value, j) => value - rate * (g[j] + correction[j]));
    await letTimersRun(); // or no heartbeat would go out while it trains
  }
  tensor.values = w;
  return { lrSum: steps * rate, examples: data.targets.length, metrics: { loss: loss(data, w) } };
}

async function main(invitation, data) {
  const examples = data.targets.length;
  const evaluate = (weights) => ({ loss: loss(data, weights.get("w").values), examples });
  for await (const round of new Client(invitation).rounds({ examples, evaluate })) {
    try {
      console.log(`round ${round.number}: ${await round.submit(await train(round, data))}`);
    } catch (error) {
      await round.fail(error.name).catch(() => {});
      throw error;
    }
  }
}

try {
  if (process.argv.length !== 4) throw new Error("usage: node site.js INVITATION DATA");
  await main(readJson(process.argv[2]), readJson(process.argv[3]));
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
}
