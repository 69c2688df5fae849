// @serenis/mysql-queue.

const { MysqlQueue } = require("@serenis/mysql-queue");
const { createConnection, PromiseConnection } = require("mysql2/promise");

// MariaDB has no functional indexes, so the one in its migrations becomes a plain one.
async function adaptToMariaDB(uri) {
  const connection = await createConnection(uri);
  const [[{ version }]] = await connection.query("SELECT version() AS version");
  await connection.end();
  if (!version.includes("MariaDB")) return;
  const { query } = PromiseConnection.prototype;
  PromiseConnection.prototype.query = function (sql, ...rest) {
    const plain = sql.replace(/\(CASE WHEN .* THEN (pendingDedupKey) ELSE NULL END\)/, "$1");
    return query.call(this, plain, ...rest);
  };
}

module.exports = (url, seen, work) => {
  const dbUri = url.split("?")[0];
  const queue = MysqlQueue({ dbUri, loggingLevel: "error" });
  const job = (text) => ({ name: "task", payload: { text } });
  return {
    async install() {
      await adaptToMariaDB(dbUri);
      await queue.globalInitialize();
      await queue.upsertQueue("task");
    },
    enqueue: (text) => queue.enqueue("task", job(text)),
    enqueueMany: (texts) => queue.enqueue("task", texts.map(job)),
    async work() {
      async function handler(jobs) {
        for (const { payload } of jobs) {
          // MariaDB's JSON is text, which the driver may leave unparsed.
          seen((typeof payload === "string" ? JSON.parse(payload) : payload).text);
        }
      }
      await (await queue.work("task", handler, work)).start();
    },
  };
};
