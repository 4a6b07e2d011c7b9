// One call: what the proxy is told, and what its response or its silence means.
"use strict";

const { networkError, StormlessError, UnknownOutcome } = require("./errors.js");
const { earlierDoubt, hasNoKey, remember, RETRY_COUNT } = require("./repeats.js");
const { buffered, streamed } = require("./response.js");

const QUESTION_TIMEOUT = 3000;
const MAX_DESCRIBED_BODY = 1 << 20;
const FRAMING = ["content-length", "transfer-encoding", "trailer"];
// The proxy's errors that stand for a network error. The others are the caller's own.
const NETWORK_ERRORS = [
  "upstream-failed",
  "upstream-timeout",
  "call-refused",
  "request-stalled",
  "journal-full",
  "journal-unavailable",
  "write-failed",
];

/**
 * What the proxy says of a request.
 * @typedef {{ is_write?: boolean, key?: string, first_sent?: string, journal_id?: string }} Described
 */

class Call {
  #proxy;
  #message;
  #began = Date.now();

  /**
   * @param {import("./proxy.js").Proxy} proxy
   * @param {import("./proxy.js").Message} request
   */
  constructor(proxy, request) {
    const headers = { ...request.headers };
    if (request.method !== "GET" && request.method !== "HEAD") {
      // If the proxy makes a key and then dies, the next proxy can tell the key from this.
      headers["stormless-key-seed"] = require("node:crypto").randomBytes(32).toString("hex");
    }
    if (proxy.deadline) {
      const given = headers["stormless-timeout-ms"];
      headers["stormless-timeout-ms"] = given ? `${given}, ${proxy.deadline}` : `${proxy.deadline}`;
    }
    this.#proxy = proxy;
    this.#message = { ...request, headers };
  }

  /**
   * @param {Call} [write] The write whose redirect this follows. A broken body leaves that unknown.
   * @returns {Promise<Response>}
   */
  async send(write) {
    const message = this.#message;
    const earlier = earlierDoubt(message);
    if (earlier && hasNoKey(message.headers)) {
      if (RETRY_COUNT in message.headers) remember(message, earlier);
      throw earlier;
    }
    if (earlier?.firstSent) message.headers["stormless-first-sent"] ??= earlier.firstSent.toISOString();

    let incoming;
    try {
      incoming = await this.#proxy.send(message);
    } catch (error) {
      const isPlain = message.signal?.aborted || error instanceof StormlessError;
      const native = isPlain ? error : networkError(error);
      throw message.isHandedOver ? await this.afterBreak(native) : (earlier ?? native);
    }
    const { "stormless-error": code, "stormless-outcome": outcome } = incoming.headers;
    if (!code && outcome !== "unknown") {
      const response = streamed(incoming, message.method, (error) => {
        const cut = new TypeError("terminated", { cause: error });
        return (write ?? this).afterBreak(message.signal?.aborted ? message.signal.reason : cut, response);
      });
      return response;
    }

    const response = await buffered(incoming);
    let detail = code ?? `the last response had the status ${response.status}`;
    if (code) {
      // The response to a HEAD request has no body.
      const problem = Object(await response.clone().json().catch(() => {}));
      detail = problem.detail ?? problem.title ?? code;
    }
    // With other credentials, the key's first write stands, and this request says nothing of it.
    if (outcome === "unknown" || code === "other-credentials") {
      // OpenAI's SDK drops an error that speaks of a timeout, and throws its own.
      const why = String(detail).replace(/timed? ?out/gi, "no response in time");
      throw this.#inDoubt(why, await this.#describe(), response);
    }
    const isNetworkError = NETWORK_ERRORS.includes(String(code));
    throw earlier ?? (isNetworkError ? networkError(detail) : new StormlessError(String(detail)));
  }

  /**
   * The error to throw for `error`, which came after the request was handed over.
   * @param {unknown} error
   * @param {Response} [response]
   */
  async afterBreak(error, response, why = "its response did not arrive whole") {
    const described = await this.#describe();
    // If the proxy cannot say, even a GET may be a write.
    if (described.is_write === false) return error;
    return this.#inDoubt(why, described, response, error);
  }

  /**
   * Takes note of a redirect that may follow a write which was applied. If the next request gets an
   * error, an SDK would send this one again.
   * @param {Response} response
   */
  noteRedirect(response) {
    this.#inDoubt("it got a redirect", {}, response);
  }

  /** @returns {Promise<Described>} */
  async #describe() {
    const { method, target, headers, body } = this.#message;
    const kept = Object.entries(headers).filter(([name]) => !FRAMING.includes(name));
    const small = body instanceof Uint8Array && body.length <= MAX_DESCRIBED_BODY ? body : null;
    const length = String(small?.length ?? 0);
    const question = {
      method: "OPTIONS",
      target,
      headers: { ...Object.fromEntries(kept), "content-length": length, "stormless-describe": method },
      body: small,
      signal: AbortSignal.timeout(QUESTION_TIMEOUT),
    };
    // A proxy that is dying can still accept one connection.
    for (let attempt = 0; attempt < 2; attempt++) {
      try {
        const reply = await buffered(await this.#proxy.send({ ...question }));
        return reply.ok ? Object(await reply.json()) : {};
      } catch {
        continue;
      }
    }
    return {};
  }

  /**
   * @param {string} why
   * @param {Described} described
   * @param {Response} [response]
   * @param {unknown} [cause]
   */
  #inDoubt(why, described, response, cause) {
    const { method, target, headers } = this.#message;
    const told = [response?.headers.get("stormless-first-sent"), headers["stormless-first-sent"]];
    const times = [...told, described.first_sent].map((text) => Date.parse(text ?? "") || Infinity);
    // The path may hold the key, and the query a secret.
    const write = `the ${method} to ${new URL(target).host}`;
    const error = new UnknownOutcome(`${write} may or may not have been applied: ${why}`, {
      key: "key" in described ? described.key : headers["idempotency-key"],
      firstSent: new Date(Math.min(this.#began, ...times)),
      journalId: response?.headers.get("stormless-journal-id") ?? described.journal_id,
      response,
      cause,
    });
    remember(this.#message, error);
    return error;
  }
}

exports.Call = Call;
