// Times one client, and prints the seconds for its first call and for each later one, as JSON:
// speed.mjs URL METHOD ROUNDS CALLS. Each round times Node's own fetch too.
import { createFetch } from "stormless";

const [url, method, rounds, calls] = process.argv.slice(2);
const init = method === "POST" ? { method, body: "a".repeat(200) } : {};

/**
 * @param {typeof fetch} client
 * @param {number} count
 */
async function timeCalls(client, count) {
  const began = performance.now();
  for (let call = 0; call < count; call++) {
    const response = await client(url, init);
    if (!response.ok) throw new Error(`the status is ${response.status}`);
    await response.arrayBuffer();
  }
  return (performance.now() - began) / count / 1000;
}

const ours = createFetch();
const first = await timeCalls(ours, 1);
const pairs = [];
for (let round = 0; round < Number(rounds); round++) {
  pairs.push([await timeCalls(ours, Number(calls)), await timeCalls(fetch, Number(calls))]);
}
console.log(JSON.stringify({ first, pairs }));
