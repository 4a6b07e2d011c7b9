// The proxy processes that this process has started.
"use strict";

const { spawn } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const { findBinary } = require("./binary.js");
const { StormlessError } = require("./errors.js");

/**
 * How a proxy is started. Fetches with the same command share one proxy, and so its budgets.
 * @typedef {object} Command
 * @property {string[]} flags
 * @property {NodeJS.ProcessEnv} env
 * @property {string} cwd
 * @property {string | undefined} roots The certificates to trust, as PEM.
 * @property {number | undefined} configChangedAt
 *
 * @typedef {{ address: string, ready: Promise<string>, stop: () => void }} Child
 */

// With more different settings than this, the oldest proxy is stopped. It starts again when needed.
const MAX_CHILDREN = 16;
// A socket's path may have about 100 bytes.
const MAX_TEMPORARY_FOLDER = 64;

/** @type {Map<string, Child>} */
const children = new Map();

/**
 * Starts a proxy. It ends when its stdin closes, as it does when this process dies.
 * @param {Command} command
 * @returns {Child}
 */
function start({ flags, env, cwd, roots }) {
  const binary = findBinary();
  const base = Buffer.byteLength(os.tmpdir()) <= MAX_TEMPORARY_FOLDER ? os.tmpdir() : "/tmp";
  const folder = fs.mkdtempSync(path.resolve(base, "stormless-"));
  const address = `unix:${folder}/socket`;
  if (roots) {
    env = { ...env, SSL_CERT_FILE: `${folder}/roots.pem`, SSL_CERT_DIR: undefined };
    fs.writeFileSync(`${folder}/roots.pem`, roots);
  }
  const child = spawn(binary, ["proxy", `--by-url=${address}`, "--child", ...flags], {
    cwd,
    env,
    stdio: ["pipe", 2, "pipe"],
    // Ctrl-C must not stop the proxy while the program is still finishing its calls.
    detached: true,
  });
  child.on("close", () => fs.rm(folder, { recursive: true, force: true }, () => {}));
  const ready = new Promise((resolve, reject) => {
    let said = "";
    /** @param {string} why */
    const fail = (why) => reject(new StormlessError(`the proxy cannot start: ${why}`));
    child.on("error", (error) => fail(error.message));
    child.on("close", (code, signal) => fail(said.trim() || `it exited with ${code ?? signal}`));
    child.stderr?.setEncoding("utf8").on("data", (text) => (said += text));
    child.stderr?.on("end", () => {
      const lines = said.trimEnd().split("\n");
      if (!lines.includes("ready")) return;
      for (const line of lines) if (line !== "ready") console.error(line);
      // Neither keeps a finished script alive.
      child.unref();
      /** @type {import("node:net").Socket} */ (child.stdin).unref();
      resolve(address);
    });
  });
  return { address, ready, stop: () => child.stdin?.destroy() };
}

/**
 * Where the proxy for `command` listens. It is started unless one is running that is not at the
 * `unreachable` address.
 * @param {Command} command
 * @param {string} [unreachable]
 */
async function addressOf(command, unreachable) {
  const key = JSON.stringify(command);
  const known = children.get(key);
  if (known && known.address !== unreachable) return known.ready;
  if (known || children.size >= MAX_CHILDREN) {
    const [stopped] = known ? [key] : children.keys();
    children.get(stopped)?.stop();
    children.delete(stopped);
  }
  try {
    const child = start(command);
    children.set(key, child);
    return await child.ready;
  } catch (error) {
    children.delete(key);
    if (error instanceof StormlessError) throw error;
    throw new StormlessError(`the proxy cannot start: ${error}`);
  }
}

module.exports = { addressOf };
