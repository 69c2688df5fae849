// pg-boss.

const { PgBoss } = require("pg-boss");

module.exports = (connectionString, seen, { notify = false, ...work }) => {
  const boss = new PgBoss({ connectionString, useListenNotify: notify });
  boss.on("error", console.error);
  return {
    connect: () => boss.start(),
    install: () => boss.createQueue("task", { notify }),
    enqueue: (text) => boss.send("task", { text }),
    enqueueMany: (texts) => boss.insert("task", texts.map((text) => ({ data: { text } }))),
    work: () =>
      boss.work("task", work, async (jobs) => {
        for (const job of jobs) seen(job.data.text);
      }),
  };
};
