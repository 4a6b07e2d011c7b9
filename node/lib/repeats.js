// Recognises an SDK's own retry of a write that is unknown.
//
// The proxy sees each retry as a new call. Without this it would send the write again, or report
// `failed` for a write whose first call may have been applied.
"use strict";

const { UnknownOutcome } = require("./errors.js");

// Longer than any SDK pauses between two retries.
const REMEMBERED_FOR = 300_000;
// The SDKs of OpenAI, Anthropic and others count their retries in this header.
const RETRY_COUNT = "x-stainless-retry-count";
// Their older versions do not, so for a short time any equal request counts as a retry.
const UNCOUNTED_FOR = 60_000;

/**
 * Whether the request is from one of those SDKs, whose retry must not be sent at all.
 * @param {Record<string, string>} headers
 */
const hasNoKey = (headers) => RETRY_COUNT in headers || "x-stainless-lang" in headers;

/**
 * The oldest is first.
 * @type {Map<string, { until: number, error: UnknownOutcome }>}
 */
const unknown = new Map();

/**
 * What all of an SDK's attempts at one call have in common, if the request is an SDK's.
 * @param {import("./proxy.js").Message} message
 */
function identity({ method, target, headers, body }) {
  /** @type {string | Uint8Array} */
  let detail;
  if (hasNoKey(headers)) {
    // Each attempt of an upload has another boundary, of the same length.
    const isStable = !headers["content-type"]?.startsWith("multipart/");
    detail = body instanceof Uint8Array && isStable ? body : (headers["content-length"] ?? "");
  } else if (headers["user-agent"]?.startsWith("Stripe/") && "idempotency-key" in headers) {
    detail = headers["idempotency-key"];
  } else {
    return undefined;
  }
  const hash = require("node:crypto").createHash("sha256");
  return hash.update(`${method} ${target} `).update(detail).digest("base64");
}

/**
 * A copy has no response, which would keep its body in memory.
 * @param {UnknownOutcome} error
 */
function copy({ message, key, firstSent, journalId }) {
  return new UnknownOutcome(message, { key, firstSent, journalId });
}

/**
 * @param {import("./proxy.js").Message} message
 * @param {UnknownOutcome} error
 */
function remember(message, error) {
  const id = identity(message);
  if (!id) return;
  const now = performance.now();
  for (const [oldest, { until }] of unknown) {
    if (until > now) break;
    unknown.delete(oldest);
  }
  unknown.delete(id);
  const isUncounted = hasNoKey(message.headers) && !(RETRY_COUNT in message.headers);
  unknown.set(id, { until: now + (isUncounted ? UNCOUNTED_FOR : REMEMBERED_FOR), error: copy(error) });
}

/**
 * How the call that this request repeats has ended, if that was unknown.
 * @param {import("./proxy.js").Message} message
 */
function earlierDoubt(message) {
  if (unknown.size === 0 || message.headers[RETRY_COUNT] === "0") return undefined;
  const found = unknown.get(identity(message) ?? "");
  return found && found.until > performance.now() ? copy(found.error) : undefined;
}

module.exports = { earlierDoubt, hasNoKey, remember, RETRY_COUNT };
