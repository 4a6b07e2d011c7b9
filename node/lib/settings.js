// What a user can set, and the proxy's command that follows from it.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const { fileURLToPath } = require("node:url");
const { StormlessError } = require("./errors.js");
const { nodeRoots } = require("./tls.js");

const NAMES = ["config", "preset", "deadline", "journal", "caFile", "clientCert", "clientKey", "proxy"];
const FILES = /** @type {const} */ (["config", "caFile", "clientCert", "clientKey"]);

/** @param {string | URL | undefined} file */
const pathOf = (file) => (file instanceof URL ? fileURLToPath(file) : file);

class Settings {
  /** @param {import("./index.js").Options} options */
  constructor(options) {
    options = Object.fromEntries(Object.entries(options).filter(([, value]) => value !== null));
    const unknown = Object.keys(options).find((name) => !NAMES.includes(name));
    if (unknown) throw new StormlessError(`there is no option \`${unknown}\`; use ${NAMES.join(", ")}`);
    const { deadline, proxy } = options;
    if (deadline !== undefined && !(Number.isFinite(deadline) && deadline > 0)) {
      throw new StormlessError("`deadline` must be a number of milliseconds above 0");
    }
    if (proxy && !/^http:\/\//i.test(String(proxy))) {
      throw new StormlessError("stormless can use a forward proxy only if its URL starts with http://");
    }
    for (const name of FILES) {
      // Node's own `ca`, `cert` and `key` take the contents, and any user can read a process's arguments.
      const file = pathOf(options[name]) ?? "";
      if (typeof file !== "string" || file.includes("-----")) {
        throw new StormlessError(`\`${name}\` must be the path of a file, not its contents`);
      }
    }
    this.options = { ...options, deadline: deadline && Math.ceil(deadline) };
    // Relative paths must mean the same when the proxy starts again.
    this.cwd = process.cwd();
  }

  /** The proxy in STORMLESS_PROXY is already running, so it can be given only a deadline. */
  checkForSharedProxy() {
    const given = Object.entries(this.options).find(([name, value]) => value && name !== "deadline");
    if (given) {
      throw new StormlessError(
        `STORMLESS_PROXY is set, so \`${given[0]}\` would have no effect; configure that proxy instead`,
      );
    }
  }

  /**
   * @param {boolean} hasPauses
   * @returns {import("./child.js").Command}
   */
  command(hasPauses) {
    const { config, preset, deadline, journal, caFile, clientCert, clientKey, proxy } = this.options;
    const env = { ...process.env };
    // These two may hold a password, and any user can read a process's arguments.
    if (journal !== undefined) env.STORMLESS_JOURNAL = journal;
    if (proxy) Object.assign(env, { HTTPS_PROXY: String(proxy), NO_PROXY: "", no_proxy: "" });
    const values = {
      threads: 1,
      "caller-idle-timeout": "10m",
      "log-level": env.STORMLESS_LOG || "error",
      config: pathOf(config),
      preset,
      deadline: deadline && `${deadline}ms`,
      "ca-file": pathOf(caFile),
      "client-cert": pathOf(clientCert),
      "client-key": pathOf(clientKey),
    };
    const given = Object.entries(values).filter(([, value]) => value !== undefined);
    const flags = ["--any-origin", ...given.map(([name, value]) => `--${name}=${value}`)];
    if (!hasPauses) flags.push("--no-pauses");
    const file = path.resolve(this.cwd, values.config ?? "stormless.toml");
    const configChangedAt = fs.existsSync(file) ? fs.statSync(file).mtimeMs : undefined;
    return { flags, env, cwd: this.cwd, roots: caFile ? undefined : nodeRoots(), configChangedAt };
  }
}

exports.Settings = Settings;
