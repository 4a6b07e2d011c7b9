// What a call resolves or rejects with.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import zlib from "node:zlib";
import { createFetch, StormlessError, UnknownOutcome } from "stormless";
import { answer, configFile, cut, folder, lose, POST, rejection, serve, setEnv, stall, until } from "./support.mjs";

const fetch = createFetch();

test("a read is retried", async (t) => {
  const service = await serve(t, [lose, answer(503), answer(200)]);
  assert.deepEqual(await (await fetch(service.url)).json(), { id: "17" });
  assert.equal(service.requests.length, 3);
});

for (const [name, fault] of Object.entries({ lost: lose, 500: answer(500, "oops"), cut })) {
  test(`a write in doubt is unknown and is sent once: ${name}`, async (t) => {
    const [service, before] = [await serve(t, [fault, answer(201)]), Date.now() - 1000];
    const call = fetch(`${service.url}/k-1?hunter2`, { ...POST, headers: { "Idempotency-Key": "k-1" } });
    const write = await rejection(call.then((response) => response.text()));
    assert.ok(write instanceof UnknownOutcome, write);
    assert.deepEqual([service.ledger, write.key, write.journalId], [["k-1"], "k-1", null]);
    assert.ok(before < write.firstSent && write.firstSent <= Date.now());
    assert.doesNotMatch(inspect(write), /hunter2|k-1/);
    if (name === "500") assert.equal(await write.response.text(), "oops");
  });
}

test("a keyed write is retried, and can be resumed", async (t) => {
  const service = await serve(t, [lose]);
  const fetch = createFetch({ config: configFile(t, service.url, "safety = 'key'\npolicy.base = '1ms'") });
  const { key, firstSent } = await rejection(fetch(`${service.url}/orders`, POST));
  service.steps = [answer(201)];
  const headers = { "Idempotency-Key": key, "Stormless-First-Sent": firstSent.toISOString() };
  assert.equal((await fetch(`${service.url}/orders`, { ...POST, headers })).status, 201);
  assert.deepEqual(service.ledger, Array(5).fill(key));
});

test("a call that failed gives fetch's own error, or the last response", async (t) => {
  setEnv(t, "STORMLESS_PAUSES", "off");
  let gone;
  await t.test("a port is freed", async (t) => (gone = await serve(t, [])));
  for (const method of ["POST", "HEAD"]) {
    await assert.rejects(fetch(gone.url, { method }), { name: "TypeError", message: "fetch failed" });
  }
  const service = await serve(t, [answer(503)]);
  assert.equal((await fetch(service.url)).headers.get("stormless-outcome"), "failed");
  service.steps = [cut];
  await assert.rejects((await fetch(service.url)).text(), { name: "TypeError", message: "terminated" });
});

test("the deadline, the preset and the switch for pauses reach the proxy", async (t) => {
  const service = await serve(t, [lose, answer(201), answer(429, "", { "retry-after": 25 }), answer(200), stall]);
  service.honoursKeys = true;
  assert.equal((await createFetch({ preset: "stripe" })(service.url, POST)).status, 201);
  setEnv(t, "STORMLESS_PAUSES", "off");
  assert.equal((await fetch(service.url, { signal: AbortSignal.timeout(20_000) })).status, 200);
  await assert.rejects(createFetch({ deadline: 200 })(service.url), TypeError);
  assert.ok(service.requests.at(-1).headers["stormless-timeout-ms"] <= 200);
  assert.equal(service.ledger.length, 1);
});

test("an abort cuts the call, and leaves a write unknown with its key and its entry", async (t) => {
  const service = await serve(t, [stall]);
  const abortOnArrival = async (fetch, init) => {
    const [controller, count] = [new AbortController(), service.requests.length];
    const error = rejection(fetch(new Request(service.url, { ...init, signal: controller.signal })));
    await until(() => service.requests.length > count);
    controller.abort();
    return error;
  };
  assert.equal((await abortOnArrival(fetch, {})).name, "AbortError");
  await until(() => service.requests[0].response.destroyed);
  const journaled = createFetch({ preset: "stripe", journal: `sqlite:${folder(t)}/writes.db` });
  const write = await abortOnArrival(journaled, POST);
  assert.deepEqual([write.name, write.cause.name, [write.key]], ["UnknownOutcome", "AbortError", service.ledger]);
  answer(201)(service.requests[1].response);
  assert.equal((await journaled.waitFor(write.journalId)).status, 201);
  await assert.rejects(fetch(service.url, { ...POST, signal: AbortSignal.abort() }), { name: "AbortError" });
  assert.equal(service.ledger.length, 1);
});

test("bodies stream in both directions, and can be stopped", async (t) => {
  const service = await serve(t, [(response) => response.write("first")]);
  const chunks = Array.from({ length: 30 }, (_, n) => Buffer.alloc(100_000, n));
  const upload = { method: "POST", body: ReadableStream.from(chunks), duplex: "half" };
  const reader = (await fetch(service.url, upload)).body.getReader();
  assert.ok(service.requests[0].body.equals(Buffer.concat(chunks)));
  assert.equal(Buffer.from((await reader.read()).value).toString(), "first");
  await reader.cancel();
  await until(() => service.requests[0].response.destroyed);

  const controller = new AbortController();
  const text = (await fetch(service.url, { signal: controller.signal })).text();
  controller.abort();
  await assert.rejects(text, { name: "AbortError" });
  service.steps = [answer(200, Buffer.concat(chunks))];
  assert.ok(Buffer.concat(chunks).equals(Buffer.from(await (await fetch(service.url)).arrayBuffer())));
});

test("requests and responses are as with Node's own fetch", async (t) => {
  const [service, elsewhere] = [await serve(t, []), await serve(t, [answer(200)])];
  const moved = (status, location = "/b?c") => [answer(status, "", { location }), answer(200)];
  const headers = { authorization: "secret", "x-mine": "1" };
  const cases = [
    [[answer(200, zlib.gzipSync("a"), { "content-encoding": "gzip", "set-cookie": ["a=1", "b=2"] })], {}],
    [[answer(200, zlib.brotliCompressSync("a"), { "content-encoding": "br" })], {}],
    [[answer(200, "a", { "content-encoding": "other" })], {}],
    [[(response) => response.writeHead(200, { "content-encoding": "gzip" }).end()], {}],
    [moved(307), { method: "PUT", body: new Blob([Buffer.alloc(2 << 20)]) }],
    [[answer(204, "")], { method: "DELETE" }],
    [[answer(200)], { method: "HEAD" }],
    [[answer(404)], { method: "POST" }],
    ...["é", new URLSearchParams("a=1"), new Uint8Array(3), new Blob([Buffer.alloc(2 << 20)])].map((body) => [
      [answer(201)],
      { method: "PUT", body },
    ]),
    ...[301, 302, 303, 307, 308].map((status) => [moved(status), { ...POST, headers }]),
    [moved(302), { redirect: "manual" }],
    [moved(302), { redirect: "error" }],
    [moved(302, "ftp://a"), {}],
    [moved(302).slice(0, 1), {}],
    [moved(307, elsewhere.url), { headers }],
  ];
  const sent = ({ method, url, body, headers }) => [
    [method, url, body.toString(), Number(headers["content-length"] ?? 0)],
    ["content-type", "authorization", "x-mine", "accept", "user-agent"].map((name) => headers[name]),
  ];
  const got = async (it) => [it.status, it.clone().url, it.redirected, it.headers.getSetCookie(), await it.text()];
  for (const [steps, init] of cases) {
    for (const input of [(url) => [url, init], (url) => [new Request(url, init)]]) {
      const seen = [];
      for (const client of [fetch, globalThis.fetch]) {
        [service.steps, service.requests, elsewhere.requests] = [[...steps], [], []];
        const result = await client(...input(`${service.url}/a#b`)).then(got, (error) => error.name);
        seen.push([result, [...service.requests, ...elsewhere.requests].map(sent)]);
      }
      assert.deepEqual(seen[0], seen[1]);
    }
  }
});

test("a write whose redirect fails is unknown", async (t) => {
  setEnv(t, "STORMLESS_PAUSES", "off");
  for (const fault of [lose, answer(503), answer(401), cut]) {
    const service = await serve(t, [answer(303, "", { location: "/b" }), answer(302, "", { location: "/c" }), fault]);
    await assert.rejects(fetch(service.url, POST).then((it) => it.text()), { name: "UnknownOutcome", message: /POST/ });
  }
});

test("a stream that is longer than its stated length is not applied cut short", async (t) => {
  const service = await serve(t, [answer(201)]);
  async function* chunks() {
    yield Buffer.from("ab");
    await sleep(200);
    yield Buffer.from("c");
  }
  const body = ReadableStream.from(chunks());
  await assert.rejects(fetch(service.url, { ...POST, body, duplex: "half", headers: { "content-length": "2" } }));
  assert.deepEqual(service.requests.filter((request) => request.body?.length), []);
});

test("an SDK that does not count its retries does not repeat a write", async (t) => {
  const service = await serve(t, [lose, answer(201)]);
  const call = () => fetch(service.url, { ...POST, headers: { "x-stainless-lang": "js" } });
  await assert.rejects(call().catch(call), UnknownOutcome);
  assert.equal(service.ledger.length, 1);
});

test("a journal's entry can be awaited", async (t) => {
  const service = await serve(t, [stall]);
  service.honoursKeys = true;
  const config = configFile(t, service.url, "safety = 'key'\npolicy.deadline = '500ms'", "deliver_for = '1h'");
  const fetch = createFetch({ config, journal: `sqlite:${folder(t)}/writes.db` });
  const accepted = await fetch(`${service.url}/orders`, { ...POST, headers: { prefer: "respond-async" } });
  const id = accepted.headers.get("stormless-journal-id");
  await assert.rejects(fetch.waitFor(id, { signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  service.steps = [answer(201, "done")];
  const { state, response } = await fetch.waitFor(id);
  assert.deepEqual([state, await response.text(), service.ledger.length], ["answered", "done", 1]);

  service.steps = [lose];
  await assert.rejects(fetch.waitFor((await rejection(fetch(service.url, POST))).journalId), UnknownOutcome);
  for (const missing of ["0".repeat(id.length), "../a", null]) {
    await assert.rejects(fetch.waitFor(missing), StormlessError);
  }
});
