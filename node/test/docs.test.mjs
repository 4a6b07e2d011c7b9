// The snippets in the README and the manual, with the real SDKs, and the drill.
import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import {
  answer,
  CHECKOUT,
  COMMAND,
  configFile,
  cut,
  killProxy,
  lose,
  rejection,
  run,
  script,
  serve,
  snippet,
  stall,
} from "./support.mjs";

for (const [page, heading] of [["README.md", "Node"], ["docs/guides/node.md", "## fetch"]]) {
  test(`the snippet in ${page} reports a lost write, and sends it once`, async (t) => {
    const service = await serve(t, [lose, answer(201)]);
    const { stdout } = await run(script(snippet(page, heading, { "https://orders.example": service.url })));
    assert.deepEqual([stdout.split(" ")[0], service.ledger.length], ["unknown", 1]);
  });
}

test("the journal's snippet waits for its write", async (t) => {
  const service = await serve(t, [answer(201)]);
  const cwd = path.dirname(configFile(t, `${service.url}/v1`, "", "deliver_for = '1h'"));
  const code = snippet("docs/guides/node.md", "## Keep", { "https://orders.example": service.url });
  assert.equal((await run(script(code), { cwd })).stdout, "answered 201\n");
});

/** Runs a recipe, and returns the first word that it prints and the service. */
async function recipe(t, sdk, steps, settings) {
  const service = await serve(t, steps);
  service.honoursKeys = sdk === "Stripe";
  const { port } = new URL(service.url);
  const replacements =
    sdk === "Stripe"
      ? { "maxNetworkRetries: 0": `host: "127.0.0.1", port: ${port}, protocol: "http", maxNetworkRetries: ${settings}` }
      : { "maxRetries: 0": `baseURL: "${service.url}", maxRetries: ${settings}` };
  const code = snippet("docs/guides/sdks.md", `## ${sdk} in Node`, replacements);
  const env = { STRIPE_API_KEY: "test", OPENAI_API_KEY: "test", STORMLESS_PAUSES: "off" };
  const { stdout } = await run(script(code), { env });
  return [stdout.split(" ")[0], service.ledger.length];
}

const FAULTS = { lost: lose, cut, 500: answer(500, '{"error":{}}'), killed: killProxy };

for (const sdk of ["Stripe", "OpenAI"]) {
  test(`${sdk}: a write goes through`, async (t) => {
    assert.deepEqual(await recipe(t, sdk, [answer(200)], 0), ["created", 1]);
  });
  for (const retries of [0, 1]) {
    for (const [name, fault] of Object.entries(FAULTS)) {
      test(`${sdk} with ${retries} retries: the write is unknown and runs once: ${name}`, async (t) => {
        assert.deepEqual(await recipe(t, sdk, [fault], retries), ["unknown", 1]);
      });
    }
  }
  test(`${sdk}: its own timeout leaves the write unknown, and its retry does not repeat it`, async (t) => {
    assert.deepEqual(await recipe(t, sdk, [stall], "1, timeout: 1500"), ["unknown", 1]);
  });
}

test("Stripe: a lost response is fetched again with its key", async (t) => {
  assert.deepEqual(await recipe(t, "Stripe", [lose, answer(200)], 0), ["created", 1]);
});

test("OpenAI: its retry after a redirect does not repeat the write", async (t) => {
  const steps = [answer(303, "", { location: "/b" }), answer(409), lose];
  assert.deepEqual(await recipe(t, "OpenAI", steps, 1), ["unknown", 1]);
});

for (const extension of ["mts", "cts"]) {
  test(`a user's .${extension} program passes a type check`, async () => {
    const code = `import { createFetch, UnknownOutcome } from "stormless";
      const fetch: typeof globalThis.fetch = createFetch({ deadline: 3000 });
      fetch("").catch((error) => error instanceof UnknownOutcome && error.firstSent?.getTime());
      createFetch({ deadline: "3s" });`;
    const tsc = path.join(CHECKOUT, "node/node_modules/.bin/tsc");
    const file = script(code, extension);
    const args = ["--noEmit", "--strict", "--module", "nodenext", file];
    const { stdout } = await rejection(run(tsc, { args, cwd: path.dirname(file) }));
    assert.deepEqual(stdout.match(/\(\d+,/g), ["(4,"], stdout);
  });
}

test("the drill passes", async () => {
  const client = script(fs.readFileSync(path.join(CHECKOUT, "node/benches/drill-client.mjs")));
  const drill = ["drill", "--json", "--deadline=3s", "--start-timeout=120s", "--"];
  const args = [...drill, process.execPath, client, "stormless", "{method}", "{url}", "2.8"];
  assert.equal(JSON.parse((await run(COMMAND, { args })).stdout).result, "pass");
});
