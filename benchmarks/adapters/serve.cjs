// Runs a Node adapter for the harness, with the same commands as serve.py.

const { writeSync } = require("node:fs");
const { createInterface } = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");

const config = JSON.parse(process.argv[2]);
const TEXT = "x".repeat(config.payload);
// The same clock as Python's time.monotonic().
const now = () => Number(process.hrtime.bigint()) / 1e9;

let handled = 0;
let firstCall = null;
const latencies = [];

function seen(text) {
  if (config.stamped) latencies.push(now() - Number(text));
  firstCall ??= now();
  handled += 1;
}

const adapter = require(`./${config.adapter}.cjs`)(config.url, seen, config.settings);
const send = (text, batch) =>
  batch ? adapter.enqueueMany(Array(batch).fill(text)) : adapter.enqueue(text);

const commands = {
  async install() {
    await adapter.install();
  },

  async load({ jobs, batch }) {
    for (let done = 0; done < jobs; done += batch) await send(TEXT, Math.min(batch, jobs - done));
  },

  async enqueue({ seconds, tasks = 1, batch }) {
    const began = now();
    let jobs = 0;
    const lane = async () => {
      for (; now() < began + seconds; jobs += batch ?? 1) await send(TEXT, batch);
    };
    await Promise.all(Array.from({ length: tasks }, lane));
    return { jobs, seconds: now() - began };
  },

  async pace({ times, gap, batch }) {
    for (let n = 0, due = now(); n < times; n++) {
      due += gap * (0.5 + Math.random());
      await sleep(Math.max(0, due - now()) * 1000);
      await send(now().toFixed(6).padEnd(TEXT.length, "0"), batch);
    }
  },

  report() {
    const { user, system } = process.cpuUsage();
    const cpu = (user + system) / 1e6;
    return { handled, first_call: firstCall, latencies: latencies.splice(0), cpu };
  },

  work() {
    adapter.work();
  },
};

async function serve() {
  await adapter.connect?.();
  for await (const line of createInterface({ input: process.stdin })) {
    const [name, options] = JSON.parse(line);
    writeSync(config.replies, `${JSON.stringify((await commands[name](options)) ?? null)}\n`);
  }
  process.exit(); // The harness has gone.
}

serve();
