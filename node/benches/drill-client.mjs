// Makes one call for `stormless drill`: drill-client.mjs CLIENT METHOD URL DEADLINE.
//
// Each peer has the settings of its own documentation's example, and the deadline wherever it has a
// setting for one.

const [name, method, url, seconds] = process.argv.slice(2);
const deadline = Number(seconds) * 1000;

/** @type {Record<string, () => Promise<unknown>>} */
const clients = {
  async stormless() {
    const { createFetch } = await import("stormless");
    await createFetch({ deadline })(url, { method });
  },
  async "p-retry"() {
    const { default: pRetry } = await import("p-retry");
    const signal = AbortSignal.timeout(deadline);
    const call = async () => {
      const response = await fetch(url, { method, signal });
      if (!response.ok) throw new Error(response.statusText);
    };
    await pRetry(call, { retries: 5, signal });
  },
  async got() {
    const { default: got } = await import("got");
    await got(url, { method, signal: AbortSignal.timeout(deadline) });
  },
  async undici() {
    const { Agent, RetryAgent, request } = await import("undici");
    const dispatcher = new RetryAgent(new Agent());
    await request(url, { method, dispatcher, signal: AbortSignal.timeout(deadline) });
  },
};

await clients[name]().catch(() => process.exit(1));
process.exit(0);
