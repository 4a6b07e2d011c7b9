// A service with a ledger, and the proxy's process. The tests run in a project that has installed the package.
import assert from "node:assert/strict";
import { execFile, execSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import https from "node:https";
import os from "node:os";
import path from "node:path";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

export const CHECKOUT = process.env.STORMLESS_TEST_CHECKOUT;
export const PROJECT = fileURLToPath(new URL(".", import.meta.url));
export const COMMAND = path.join(PROJECT, "node_modules/.bin/stormless");
export const POST = { method: "POST", body: "cherry" };

for (const name of Object.keys(process.env)) if (/_PROXY$|^OPENAI_/i.test(name)) delete process.env[name];

export function answer(status, body = '{"id":"17"}', headers = {}) {
  const usual = { "content-type": "application/json", "content-length": body.length };
  return (response) => response.writeHead(status, { ...usual, ...headers }).end(body);
}

export const lose = (response) => response.destroy();
export const stall = () => {};
export const killProxy = () => proxies().forEach(kill);

export function cut(response) {
  response.writeHead(200, { "content-type": "application/json" }).write('{"id"');
  setTimeout(() => response.destroy(), 100);
}

/** Applies each POST, and then takes the next step. The last step repeats. */
export async function serve(t, steps, tls) {
  const service = { steps, requests: [], ledger: [], honoursKeys: false };
  const server = (tls ? https : http).createServer(tls ?? {}, async (request, response) => {
    request.body = await buffer(request).catch(() => null);
    service.requests.push(Object.assign(request, { response }));
    const key = request.headers["idempotency-key"];
    const isReplay = service.honoursKeys && service.ledger.includes(key);
    if (request.method === "POST" && !isReplay) service.ledger.push(key);
    (service.steps.length > 1 ? service.steps.shift() : service.steps[0])(response);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  service.url = `${tls ? "https" : "http"}://127.0.0.1:${server.address().port}`;
  return service;
}

export function folder(t) {
  const made = fs.mkdtempSync(path.join(os.tmpdir(), "test-"));
  t.after(() => fs.rmSync(made, { recursive: true, force: true }));
  return made;
}

export function setEnv(t, name, value) {
  process.env[name] = value;
  t.after(() => delete process.env[name]);
}

export function configFile(t, url, endpoint, upstream = "", method = "POST") {
  const file = path.join(folder(t), "stormless.toml");
  const table = `[[upstream.endpoint]]\nmethod = '${method}'\npath = '/orders'\n${endpoint}`;
  fs.writeFileSync(file, `[[upstream]]\nname = 'orders'\nurl = '${url}'\n${upstream}\n${table}`);
  return file;
}

/** The files of an authority, and of a certificate that serves either side. */
export function certificates(t) {
  const cwd = folder(t);
  const make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
  execSync(
    `${make} -subj /CN=authority -keyout ca.key -out ca && ` +
      `${make} -subj /CN=own -keyout key -out cert -CA ca -CAkey ca.key ` +
      "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    { cwd, stdio: "ignore" },
  );
  const [ca, cert, key] = ["ca", "cert", "key"].map((name) => path.join(cwd, name));
  const tls = { ca: fs.readFileSync(ca), cert: fs.readFileSync(cert), key: fs.readFileSync(key) };
  return { ca, cert, key, tls };
}

function readProc(file) {
  try {
    return fs.readFileSync(`/proc/${file}`, "utf8");
  } catch {
    return "";
  }
}

/** The proxies that `ancestor`, or one of its children, has started. */
export function proxies(ancestor = process.pid) {
  const children = readProc(`${ancestor}/task/${ancestor}/children`).split(" ").filter(Boolean);
  return children.flatMap((pid) => (readProc(`${pid}/cmdline`).includes("--child") ? Number(pid) : proxies(pid)));
}

export const socketOf = (pid) => /unix:([^\0]*)/.exec(readProc(`${pid}/cmdline`))[1];

/** A zombie's other threads may still have its sockets open. */
export const hasEnded = (pid) => /^$|State:\tZ.*Threads:\t1\n/s.test(readProc(`${pid}/status`));

/** It blocks until the process has died, so the event loop has not yet heard of that. */
export function kill(pid) {
  process.kill(pid, "SIGKILL");
  while (!hasEnded(pid));
}

export async function until(holds) {
  for (const deadline = Date.now() + 20_000; !holds(); await sleep(10)) {
    assert.ok(Date.now() < deadline, `never: ${holds}`);
  }
}

export async function rejection(promise) {
  return promise.then(
    () => assert.fail("it succeeded"),
    (error) => error,
  );
}

/** The first JavaScript block after `heading`, with text replaced that must be in it. */
export function snippet(page, heading, replacements) {
  const text = fs.readFileSync(path.join(CHECKOUT, page), "utf8");
  assert.ok(text.includes(heading));
  let code = text.slice(text.indexOf(heading)).split("```js\n")[1].split("```")[0];
  for (const [old, replacement] of Object.entries(replacements)) {
    assert.ok(code.includes(old), old);
    code = code.replaceAll(old, replacement);
  }
  return code;
}

/** Writes a script in the project, where it finds the package. */
export function script(code, extension = "mjs") {
  const file = path.join(fs.mkdtempSync(path.join(PROJECT, "script-")), `main.${extension}`);
  fs.writeFileSync(file, code);
  return file;
}

export function run(file, { env, cwd, args = [] } = {}) {
  const options = { env: { ...process.env, ...env }, cwd, timeout: 120_000 };
  return promisify(execFile)(process.execPath, [file, ...args], options);
}
