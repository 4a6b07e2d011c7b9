"use strict";

// Where an error keeps the one that it wraps. The last two are Stripe's.
const WRAPPED_IN = ["cause", "detail", "exception"];

class StormlessError extends Error {}
StormlessError.prototype.name = "StormlessError";

class UnknownOutcome extends Error {
  #key;
  #response;

  /**
   * @param {string} message
   * @param {ConstructorParameters<typeof import("./index.js").UnknownOutcome>[1]} details
   */
  constructor(message, { key, firstSent, journalId, response, cause } = {}) {
    super(message, cause === undefined ? undefined : { cause });
    this.#key = key ?? null;
    this.#response = response ?? null;
    this.firstSent = firstSent ?? null;
    this.journalId = journalId ?? null;
  }

  /**
   * @param {unknown} error
   * @returns {UnknownOutcome | undefined}
   */
  static find(error) {
    const seen = new Set([error]);
    for (const each of seen) {
      if (each instanceof UnknownOutcome) return each;
      if (each instanceof Error) for (const name of WRAPPED_IN) seen.add(Reflect.get(each, name));
    }
    return undefined;
  }

  // These two are getters, so that logging the error shows neither a key nor a header.
  get key() {
    return this.#key;
  }

  get response() {
    return this.#response;
  }
}
UnknownOutcome.prototype.name = "UnknownOutcome";

/**
 * What Node's own fetch rejects with when it has no response.
 * @param {unknown} cause
 */
function networkError(cause) {
  return new TypeError("fetch failed", { cause: typeof cause === "string" ? new Error(cause) : cause });
}

exports.networkError = networkError;
exports.StormlessError = StormlessError;
exports.UnknownOutcome = UnknownOutcome;
