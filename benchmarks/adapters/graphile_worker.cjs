// graphile-worker, without the line that it would log for each job.

process.env.NO_LOG_SUCCESS = "1";
const { setTimeout: pause } = require("node:timers/promises");
const { makeWorkerUtils, run } = require("graphile-worker");

module.exports = (connectionString, seen, { sleep, ...worker }) => {
  const preset = { worker: { connectionString, ...worker } };
  let utils;
  return {
    async install() {
      utils = await makeWorkerUtils({ preset });
      await utils.migrate();
    },
    enqueue: (text) => utils.addJob("task", { text }),
    enqueueMany: (texts) =>
      utils.addJobs(texts.map((text) => ({ identifier: "task", payload: { text } }))),
    work() {
      async function task({ text }) {
        seen(text);
        if (sleep) await pause(sleep * 1000);
      }
      return run({ preset, taskList: { task } });
    },
  };
};
