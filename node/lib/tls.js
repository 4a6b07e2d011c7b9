// The TLS and proxy settings that Node's own fetch would use. Each is passed on or refused.
"use strict";

const fs = require("node:fs");
const { StormlessError } = require("./errors.js");

/** @type {typeof import("node:tls") & { getCACertificates?: () => string[] }} */
const tls = require("node:tls");

const DISPATCHERS = [2, 1].map((version) => Symbol.for(`undici.globalDispatcher.${version}`));
const FLAGS = `${process.execArgv} ${process.env.NODE_OPTIONS}`;
// Some builds start with other ciphers than the built-in ones, and the test runner gives the flag unasked.
const USUAL_CIPHERS = FLAGS.includes("--tls-cipher-list")
  ? require("node:crypto").constants.defaultCoreCipherList
  : tls.DEFAULT_CIPHERS;

/** A value that changes when the program changes the certificates that Node trusts. */
const trustVersion = () => tls.getCACertificates?.();

/** The certificates that Node trusts, unless they are the system's. A small container may have no others. */
function nodeRoots() {
  if (FLAGS.includes("--use-openssl-ca")) return undefined;
  if (tls.getCACertificates) return tls.getCACertificates().join("\n");
  const extra = process.env.NODE_EXTRA_CA_CERTS;
  // Node has already warned of a file that is missing, and gone on without it.
  const added = extra && fs.existsSync(extra) ? fs.readFileSync(extra, "utf8") : "";
  return [...tls.rootCertificates, added].join("\n");
}

/**
 * What undici keeps in `object` under a symbol.
 * @param {object} object
 * @param {string} name
 */
function hidden(object, name) {
  const key = Object.getOwnPropertySymbols(object).find((symbol) => symbol.description === name);
  return key && Reflect.get(object, key);
}

/**
 * The first setting of the global dispatcher that `options` do not replace.
 * @param {import("./index.js").Options} options
 * @param {boolean} isTls
 */
function unusableGlobalSetting({ caFile, clientCert, proxy }, isTls) {
  const dispatcher = Reflect.get(globalThis, DISPATCHERS[0]) ?? Reflect.get(globalThis, DISPATCHERS[1]);
  if (!dispatcher) return undefined;
  const kind = dispatcher.constructor.name;
  if (kind !== "Agent" && !(proxy && kind.endsWith("ProxyAgent"))) return `its kind, ${kind}`;
  if (!isTls) return undefined;
  const connect = hidden(dispatcher, "request tls settings") ?? hidden(dispatcher, "options")?.connect ?? {};
  if (typeof connect === "function") return "`connect`";
  const replaced = [...(caFile ? ["ca"] : []), ...(clientCert ? ["cert", "key"] : [])];
  /** @param {string} name */
  const isHarmless = (name) =>
    connect[name] === undefined ||
    (name === "rejectUnauthorized" && connect[name] === true) ||
    /timeout|keepalive|family/i.test(name);
  const name = Object.keys(connect).find((it) => !isHarmless(it) && !replaced.includes(it));
  return name && `\`${name}\``;
}

/**
 * Refuses a request for which Node's own fetch would use a setting that the proxy cannot.
 * @param {import("./index.js").Options} options
 * @param {URL} url
 * @param {unknown} [input]
 * @param {{ dispatcher?: unknown, agent?: unknown }} [init]
 */
function refuseUnusable(options, url, input, init) {
  const isTls = url.protocol === "https:";
  const instead = "createFetch has the options caFile, clientCert, clientKey and proxy";
  if (init?.dispatcher || init?.agent || (input instanceof Request && hidden(input, "dispatcher"))) {
    throw new StormlessError(`stormless cannot use a dispatcher or an agent; ${instead}`);
  }
  const setting = unusableGlobalSetting(options, isTls);
  if (setting) throw new StormlessError(`stormless cannot use the global dispatcher, because of ${setting}; ${instead}`);
  if (options.proxy && !isTls) {
    throw new StormlessError(
      "stormless sends no http:// URL through a forward proxy, since that would hide whether a write was sent",
    );
  }
  if (!isTls) return;
  if (process.env.NODE_TLS_REJECT_UNAUTHORIZED === "0") {
    throw new StormlessError("stormless always checks certificates; unset NODE_TLS_REJECT_UNAUTHORIZED, and give `caFile`");
  }
  const hasUsualVersions = tls.DEFAULT_MIN_VERSION !== "TLSv1.3" && tls.DEFAULT_MAX_VERSION === "TLSv1.3";
  if (!hasUsualVersions || tls.DEFAULT_CIPHERS !== USUAL_CIPHERS) {
    throw new StormlessError("stormless uses TLS 1.2 and 1.3, and cannot take Node's own versions or ciphers");
  }
}

module.exports = { nodeRoots, refuseUnusable, trustVersion };
