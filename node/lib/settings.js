// What a user can set, and the proxy's command that follows from it.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const { fileURLToPath } = require("node:url");
const { StormlessError } = require("./errors.js");

const NAMES = ["config", "preset", "deadline", "journal", "caFile", "clientCert", "clientKey", "proxy"];
const DISPATCHERS = [2, 1].map((version) => Symbol.for(`undici.globalDispatcher.${version}`));
const USE_OPTIONS = "give createFetch the options caFile, clientCert, clientKey or proxy instead";

/** @param {string | URL | undefined} file */
const pathOf = (file) => (file instanceof URL ? fileURLToPath(file) : file);

class Settings {
  /** @param {import("./index.js").Options} options */
  constructor(options) {
    const unknown = Object.keys(options).find((name) => !NAMES.includes(name));
    if (unknown) throw new StormlessError(`there is no option \`${unknown}\`; use ${NAMES.join(", ")}`);
    const { deadline, proxy } = options;
    if (deadline !== undefined && !(Number.isFinite(deadline) && deadline > 0)) {
      throw new StormlessError("`deadline` must be a number of milliseconds above 0");
    }
    if (proxy && !/^http:\/\//i.test(String(proxy))) {
      throw new StormlessError("stormless can use a forward proxy only if its URL starts with http://");
    }
    this.options = { ...options, deadline: deadline && Math.ceil(deadline) };
    // Relative paths must mean the same when the proxy starts again.
    this.cwd = process.cwd();
  }

  /**
   * Refuses a request for which Node's own fetch would use a setting that the proxy cannot.
   * @param {URL} url
   * @param {{ dispatcher?: unknown, agent?: unknown }} init
   */
  check(url, init) {
    const { caFile, clientCert, proxy } = this.options;
    if (init.dispatcher || init.agent) {
      throw new StormlessError(`stormless cannot use a dispatcher or an agent; ${USE_OPTIONS}`);
    }
    const dispatcher = Reflect.get(globalThis, DISPATCHERS[0]) ?? Reflect.get(globalThis, DISPATCHERS[1]);
    const isAgent = !dispatcher || dispatcher.constructor.name === "Agent";
    const isTls = url.protocol === "https:";
    if (isAgent ? isTls && !caFile && !clientCert && hasTlsSettings(dispatcher) : !proxy) {
      throw new StormlessError(`stormless cannot use the global dispatcher's settings; ${USE_OPTIONS}`);
    }
    if (proxy && !isTls) {
      throw new StormlessError(
        "stormless sends no http:// URL through a forward proxy, since that would hide whether a write was sent",
      );
    }
    if (isTls && process.env.NODE_TLS_REJECT_UNAUTHORIZED === "0") {
      throw new StormlessError(
        "stormless always checks certificates; unset NODE_TLS_REJECT_UNAUTHORIZED, and give `caFile`",
      );
    }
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
    const usesSystemRoots = `${process.execArgv} ${env.NODE_OPTIONS}`.includes("--use-openssl-ca");
    const file = path.resolve(this.cwd, values.config ?? "stormless.toml");
    const configChangedAt = fs.existsSync(file) ? fs.statSync(file).mtimeMs : undefined;
    return { flags, env, cwd: this.cwd, usesNodeRoots: !caFile && !usesSystemRoots, configChangedAt };
  }
}

/** @param {Record<symbol, { connect?: object }> | undefined} agent An Agent of undici. */
function hasTlsSettings(agent = {}) {
  const key = Object.getOwnPropertySymbols(agent).find((symbol) => symbol.description === "options");
  const connect = key && agent[key].connect;
  const isOnlyTiming = (/** @type {string} */ name) => /timeout|keepalive|family/i.test(name);
  return typeof connect === "function" || !Object.keys(connect ?? {}).every(isOnlyTiming);
}

exports.Settings = Settings;
