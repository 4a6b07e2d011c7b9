// Waits for a journal's entry to end.
"use strict";

const { setTimeout: sleep } = require("node:timers/promises");
const { StormlessError, UnknownOutcome } = require("./errors.js");
const { buffered, streamed } = require("./response.js");

const FIRST_PAUSE = 20;
const LONGEST_PAUSE = 500;

/**
 * The entry, if it has ended.
 * @param {import("./proxy.js").Proxy} proxy
 * @param {string} id
 * @param {AbortSignal} [signal]
 * @returns {Promise<import("./index.js").JournalEntry | undefined>}
 */
async function read(proxy, id, signal) {
  /** @param {string} rest */
  const get = (rest) =>
    proxy.send({ method: "GET", target: `/.stormless/journal/${rest}`, headers: {}, body: null, signal });
  const reply = await buffered(await get(id));
  if (reply.status >= 500) return undefined;
  if (!reply.ok) throw new StormlessError("the proxy has no journal, or the journal has no such entry");
  const { state, attempts, status } = Object(await reply.json());
  if (state === "unknown") {
    const message = `no safe step is left; see \`stormless journal show ${id}\``;
    throw new UnknownOutcome(`the write may have been applied: ${message}`, { journalId: id });
  }
  if (state === "pending" || state === "in-doubt") return undefined;
  if (state === "failed") return { id, state, attempts, status, response: null };
  const answer = await get(`${id}/answer`);
  if (answer.headers["stormless-error"]) return void answer.resume();
  return { id, state, attempts, status, response: streamed(answer, "GET", (error) => error) };
}

/**
 * @param {import("./proxy.js").Proxy} proxy
 * @param {string} id
 * @param {AbortSignal} [signal]
 */
async function waitFor(proxy, id, signal) {
  if (typeof id !== "string" || !/^[0-9a-z]+$/i.test(id)) {
    throw new StormlessError("that is not the id of a journal's entry");
  }
  for (let pause = FIRST_PAUSE; ; pause = Math.min(pause * 2, LONGEST_PAUSE)) {
    const entry = await read(proxy, id, signal).catch((error) => {
      // After any other error it asks again, since the entry outlives a restart of the proxy.
      if (error instanceof StormlessError || error instanceof UnknownOutcome) throw error;
    });
    if (entry) return entry;
    await sleep(pause, undefined, { signal }).catch(() => signal?.throwIfAborted());
  }
}

module.exports = { waitFor };
