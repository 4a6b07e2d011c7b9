// TLS and proxy settings are honoured or refused, and so are bad options.
import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import net from "node:net";
import { test } from "node:test";
import tls from "node:tls";
import { createFetch } from "stormless";
import { Agent, ProxyAgent, setGlobalDispatcher } from "undici";
import { answer, certificates, POST, run, script, serve, setEnv } from "./support.mjs";

test("the CA and the client's certificate are used", async (t) => {
  const { ca, cert, key, tls } = certificates(t);
  const service = await serve(t, [answer(201)], tls);
  await assert.rejects(createFetch()(service.url, POST), TypeError);
  const code = `require("stormless").createFetch()("${service.url}").then((it) => console.log(it.status))`;
  assert.match((await run(script(code, "cjs"), { env: { NODE_EXTRA_CA_CERTS: ca } })).stdout, /201/);
  const strict = await serve(t, [answer(201)], { ...tls, requestCert: true });
  assert.equal((await createFetch({ caFile: ca, clientCert: cert, clientKey: key })(strict.url)).status, 201);
  assert.deepEqual(service.ledger, []);
});

test("a forward proxy is used for https and refused for http", async (t) => {
  const { ca, tls } = certificates(t);
  const [service, tunnels] = [await serve(t, [answer(201)], tls), []];
  const forward = http.createServer().on("connect", (request, near) => {
    const far = net.connect(new URL(service.url).port, "127.0.0.1");
    tunnels.push(near.on("error", () => {}), far.on("error", () => {}));
    near.write("HTTP/1.1 200 OK\r\n\r\n");
    near.pipe(far).pipe(near);
  });
  await once(forward.listen(0, "127.0.0.1"), "listening");
  t.after(() => forward.close() && tunnels.forEach((socket) => socket.destroy()));
  const fetch = createFetch({ caFile: ca, proxy: `http://127.0.0.1:${forward.address().port}` });
  assert.deepEqual([(await fetch(service.url, POST)).status, tunnels.length], [201, 2]);
  await assert.rejects(fetch(service.url.replace("https", "http")), /forward proxy/);
});

test("what cannot be used is refused by name", async (t) => {
  const service = await serve(t, [answer(201)], certificates(t).tls);
  const refuses = (message, options, init) =>
    assert.rejects(async () => createFetch(options)(service.url, init), { name: "StormlessError", message });
  await refuses(/stripe/, { preset: "strip" });
  await refuses(/missing.toml/, { config: "missing.toml" });
  await refuses(/sqlite:/, { journal: "writes.db" });
  await refuses(/milliseconds/, { deadline: "3s" });
  await refuses(/no option `dedline`/, { dedline: 3 });
  await refuses(/http:/, { proxy: "socks5://127.0.0.1:1" });
  await refuses(/dispatcher/, {}, { dispatcher: new Agent() });
  await refuses(/not its contents/, { clientKey: "-----BEGIN PRIVATE KEY-----" });
  await refuses(/not its contents/, { caFile: Buffer.from("a") });
  tls.DEFAULT_MIN_VERSION = "TLSv1.3";
  await refuses(/own versions/);
  tls.DEFAULT_MIN_VERSION = "TLSv1.2";
  for (const dispatcher of [new Agent({ connect: { ca: "a" } }), new ProxyAgent(service.url)]) {
    setGlobalDispatcher(dispatcher);
    await refuses(/global dispatcher/);
  }
  setGlobalDispatcher(new Agent({ connect: { ca: "a", checkServerIdentity() {} } }));
  await refuses(/checkServerIdentity/, { caFile: "a" });
  setGlobalDispatcher(new Agent({ connect: { ca: undefined, rejectUnauthorized: true } }));
  setEnv(t, "STORMLESS_BINARY", "/missing/stormless");
  await refuses(/missing.stormless/);
  setEnv(t, "NODE_TLS_REJECT_UNAUTHORIZED", "0");
  await refuses(/always checks/);
  assert.deepEqual(service.requests, []);
});
