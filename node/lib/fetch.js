"use strict";

const { Call } = require("./call.js");
const { networkError } = require("./errors.js");
const { waitFor } = require("./journal.js");
const { Proxy } = require("./proxy.js");
const { messageOf, redirected, requestOf } = require("./request.js");
const { fetchedFrom } = require("./response.js");
const { Settings } = require("./settings.js");
const { refuseUnusable, trustVersion } = require("./tls.js");

const REDIRECTS = [301, 302, 303, 307, 308];
const MAX_REDIRECTS = 20;

/**
 * A request's signal stops following the caller's once that request has been garbage collected.
 * @type {WeakMap<AbortSignal, Request>}
 */
const requestsInUse = new WeakMap();

/**
 * @param {import("./index.js").Options} options
 * @returns {import("./index.js").Fetch}
 */
function createFetch(options = {}) {
  const settings = new Settings(options);
  /** @type {Map<boolean, Proxy>} */
  const proxies = new Map();
  /** @type {unknown} */
  let trust;

  function currentProxy() {
    const current = trustVersion();
    if (trust !== current) proxies.clear();
    trust = current;
    // This is read for each call, so that a test can set it after the fetch was made.
    const hasPauses = process.env.STORMLESS_PAUSES !== "off";
    const proxy = proxies.get(hasPauses) ?? new Proxy(settings, hasPauses);
    proxies.set(hasPauses, proxy);
    return proxy;
  }

  /**
   * Makes one call, and then those that its redirects lead to.
   * @param {import("./proxy.js").Message} message
   * @param {Request["redirect"]} mode
   * @param {number} redirects
   * @param {Call} [write] An earlier call that led here, and that may have been applied.
   * @returns {Promise<Response>}
   */
  async function follow(message, mode, redirects, write) {
    const call = new Call(currentProxy(), message);
    const response = await call.send(write);
    const { status } = response;
    const location = REDIRECTS.includes(status) ? response.headers.get("location") : null;
    if (location === null || mode === "manual") {
      return fetchedFrom(response, message.target, redirects > 0);
    }
    response.body?.cancel().catch(() => {});
    // Only a 307 or a 308 asks for the request again. The others may follow a write that was applied.
    const mayBeApplied = status < 307;
    const isWrite = mayBeApplied && message.method !== "GET" && message.method !== "HEAD";
    if (isWrite) call.noteRedirect(response);
    try {
      if (mode === "error") throw networkError("unexpected redirect");
      if (redirects === MAX_REDIRECTS) throw networkError("redirect count exceeded");
      const next = redirected(message, status, location);
      refuseUnusable(settings.options, new URL(next.target));
      const last = await follow(next, mode, redirects + 1, write ?? (isWrite ? call : undefined));
      // These speak of the last request alone, and would pass for the write's own outcome.
      const isFailure = last.status === 401 || last.headers.get("stormless-outcome") === "failed";
      if (!isWrite || !isFailure) return last;
      last.body?.cancel().catch(() => {});
      throw networkError(`its redirect led to the status ${last.status}`);
    } catch (error) {
      throw mayBeApplied ? await call.afterBreak(error, response, "its redirect has failed") : error;
    }
  }

  /**
   * @param {string | URL | Request} input
   * @param {RequestInit} [init]
   */
  async function fetch(input, init) {
    const [request, url] = requestOf(input, init ?? {});
    refuseUnusable(settings.options, url, input, init);
    if (request.integrity) throw networkError("stormless does not check `integrity`");
    const message = await messageOf(request, url, init?.body);
    message.signal = init?.signal;
    if (message.signal === undefined && input instanceof Request) {
      message.signal = input.signal;
      requestsInUse.set(input.signal, input);
    }
    return follow(message, request.redirect, 0);
  }

  /** @type {import("./index.js").Fetch["waitFor"]} */
  fetch.waitFor = async (journalId, { signal } = {}) => waitFor(currentProxy(), journalId, signal);
  return fetch;
}

module.exports = { createFetch };
