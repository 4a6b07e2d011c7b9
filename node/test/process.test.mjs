// The life of the proxy's process, and the `stormless` command.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { once } from "node:events";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import { createFetch, UnknownOutcome } from "stormless";
import {
  answer,
  COMMAND,
  configFile,
  folder,
  hasEnded,
  kill,
  killProxy,
  POST,
  proxies,
  rejection,
  run,
  script,
  serve,
  setEnv,
  socketOf,
  until,
} from "./support.mjs";

const CLIENT = 'import { createFetch } from "stormless"; const fetch = createFetch();';

function start(t, ...args) {
  const child = spawn(process.execPath, args);
  t.after(() => child.kill());
  return child;
}

test("one proxy starts on first use, on a private socket, and again if it dies", async (t) => {
  const [service, fetches] = [await serve(t, [answer(201)]), [createFetch(), createFetch()]];
  assert.deepEqual(proxies(), []);
  await Promise.all(fetches.map(async (fetch) => (await fetch(service.url, POST)).text()));
  const [first, ...others] = proxies();
  const socket = socketOf(first);
  const modes = [socket, path.dirname(socket)].map((file) => fs.statSync(file).mode & 0o777);
  assert.deepEqual([modes, others], [[0o600, 0o700], []]);
  kill(first);
  const upload = { method: "POST", body: ReadableStream.from([Buffer.from("ab")]), duplex: "half" };
  const responses = await Promise.all([fetches[0](service.url, upload), fetches[1](service.url, POST)]);
  assert.deepEqual([responses.map((it) => it.status), proxies().length], [[201, 201], 1]);
  assert.deepEqual(service.requests.map((it) => String(it.body)).sort(), ["ab", "cherry", "cherry", "cherry"]);
  await until(() => !fs.existsSync(path.dirname(socket)));
});

test("calls in a row share one connection", async (t) => {
  const [service, fetch, sockets] = [await serve(t, [answer(201)]), createFetch(), new Set()];
  const see = ({ request }) => sockets.add(request.socket);
  subscribe("http.client.response.finish", see);
  for (const init of [{}, POST, { method: "HEAD" }, {}]) await fetch(service.url, init);
  unsubscribe("http.client.response.finish", see);
  assert.equal(sockets.size, 1);
});

test("a write that a dying proxy held is unknown, with its key and its entry", async (t) => {
  const service = await serve(t, [killProxy, answer(201)]);
  service.honoursKeys = true;
  const config = configFile(t, service.url, "safety = 'key'", "deliver_for = '1h'");
  const fetch = createFetch({ config, journal: `sqlite:${folder(t)}/writes.db` });
  const write = await rejection(fetch(`${service.url}/orders`, POST));
  assert.equal((await fetch.waitFor(write.journalId)).status, 201);
  assert.deepEqual(service.ledger, [write.key]);
});

test("a GET that a dying proxy held is unknown only if it writes", async (t) => {
  const service = await serve(t, [killProxy]);
  const fetch = createFetch({ config: configFile(t, service.url, "safety = 'never'", "", "GET") });
  await assert.rejects(fetch(service.url), TypeError);
  await assert.rejects(fetch(`${service.url}/orders`), UnknownOutcome);
  assert.equal(service.requests.length, 2);
});

test("a finished script exits without a word, though it has read no response", async (t) => {
  const service = await serve(t, [answer(201), answer(200, Buffer.alloc(4 << 20))]);
  const ran = await run(script(`${CLIENT} await fetch("${service.url}"); await fetch("${service.url}");`));
  assert.deepEqual([ran.stdout, ran.stderr, service.requests.length], ["", "", 2]);
});

test("each worker of a cluster has a proxy, which ends with it, also after SIGKILL", async (t) => {
  const service = await serve(t, [answer(201)]);
  const code = `${CLIENT} import cluster from "node:cluster";
    await fetch("${service.url}", { method: "POST" });
    if (cluster.isPrimary) [cluster.fork(), cluster.fork()];`;
  const primary = start(t, script(code));
  await until(() => service.ledger.length === 3);
  const started = proxies(primary.pid);
  const folders = started.map((pid) => path.dirname(socketOf(pid)));
  assert.equal(started.length, 3);
  primary.kill("SIGKILL");
  await until(() => started.every(hasEnded) && !folders.some(fs.existsSync));
});

for (const address of ["127.0.0.1:0", "unix:"]) {
  test(`a shared proxy is used in place of a child: ${address}`, async (t) => {
    const service = await serve(t, [answer(201)]);
    const listen = address === "unix:" ? `unix:${folder(t)}/socket` : address;
    const shared = start(t, COMMAND, "proxy", "--by-url", listen, "--upstream", service.url);
    let log = "";
    shared.stderr.on("data", (text) => (log += text));
    await until(() => log.includes(" to the upstream"));
    setEnv(t, "STORMLESS_PROXY", /forwarding (\S+)/.exec(log)[1]);
    const [fetch, before] = [createFetch({ deadline: 2000 }), proxies()];
    assert.equal((await fetch(service.url, POST)).status, 201);
    assert.ok(service.requests[0].headers["stormless-timeout-ms"] <= 2000);
    assert.deepEqual(proxies(), before);
    await assert.rejects(fetch("http://127.0.0.1:1"), /no upstream/);
    await assert.rejects(createFetch({ preset: "stripe" })(service.url), /`preset` would have no effect/);

    shared.kill("SIGTERM");
    assert.deepEqual(await once(shared, "close"), [0, null]);
    assert.match(log, /drained/);
    await assert.rejects(fetch(service.url, POST), TypeError);
  });
}

test("the command has the binary's exit code", async () => {
  assert.equal((await rejection(run(COMMAND, { args: ["--no-such-flag"] }))).code, 2);
});
