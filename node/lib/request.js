// Reads the arguments of `fetch`, and follows a redirect as the Fetch standard says.
"use strict";

const { networkError } = require("./errors.js");

/** @typedef {import("./proxy.js").Message} Message */
/** @typedef {Pick<Request, "method" | "headers" | "redirect" | "integrity">} PlainGet */

const DEFAULT_HEADERS = { accept: "*/*", "accept-encoding": "gzip, br", "user-agent": "node" };
// These are about the connection to the proxy, which is not the caller's.
const DROPPED = ["host", "connection", "keep-alive", "trailer", "transfer-encoding", "upgrade", "expect"];
const ABOUT_BODY = /^(content-(encoding|language|length|location|type)|transfer-encoding)$/;
const CREDENTIALS = /^(authorization|cookie|proxy-authorization)$/;
// Node sends any other method chunked, unless it is told that there is no body.
const WITHOUT_BODY = ["GET", "HEAD", "DELETE", "OPTIONS"];
const MAX_COPIED_BLOB = 1 << 20;

/**
 * @param {URL} url
 * @returns {string}
 */
function targetOf(url) {
  if (url.protocol !== "http:" && url.protocol !== "https:") {
    throw networkError("the URL must start with http:// or https://");
  }
  return url.origin + url.pathname + url.search;
}

/**
 * The bytes of a request's body, or its stream if it was given as one.
 * @param {Request} request
 * @param {RequestInit["body"]} given
 */
async function bodyOf(request, given) {
  if (!request.body) return null;
  if (typeof given === "string") return Buffer.from(given);
  if (given instanceof Blob && given.size > MAX_COPIED_BLOB) return given;
  let whole;
  try {
    // The standard refuses this mode for a body that was given as a stream, and only for that.
    whole = new Request(request, { method: "POST", mode: "no-cors" });
  } catch {
    return request.body;
  }
  return new Uint8Array(await whole.arrayBuffer());
}

/**
 * The request that the arguments of `fetch` stand for. A plain GET needs no `Request` to be built,
 * which would add a tenth to its time.
 * @param {string | URL | Request} input
 * @param {RequestInit} init
 * @returns {[Request | PlainGet, URL]}
 */
function requestOf(input, init) {
  const text = input instanceof Request ? input.url : `${input}`;
  const url = URL.canParse(text) ? new URL(text) : undefined;
  // Node's own message would show the password and the query.
  if (!url || url.username || url.password) {
    throw new TypeError("the URL must be a whole one, with no user or password in it");
  }
  let isPlain = !(input instanceof Request) && init.constructor === Object && (init.method ?? "GET") === "GET";
  for (const name in init) isPlain &&= ["method", "headers", "signal"].includes(name);
  if (!isPlain) return [new Request(input, init), url];
  return [{ method: "GET", headers: new Headers(init.headers), redirect: "follow", integrity: "" }, url];
}

/**
 * @param {Request | PlainGet} request
 * @param {URL} url
 * @param {RequestInit["body"]} given
 * @returns {Promise<Message>}
 */
async function messageOf(request, url, given) {
  /** @type {Record<string, string>} */
  const headers = { ...DEFAULT_HEADERS };
  // A range is of the encoded bytes, which could not be decoded alone.
  if (request.headers.has("range")) headers["accept-encoding"] = "identity";
  for (const [name, value] of request.headers) if (!DROPPED.includes(name)) headers[name] = value;
  const [target, body] = [targetOf(url), request instanceof Request ? await bodyOf(request, given) : null];
  if (body instanceof Uint8Array) headers["content-length"] = String(body.length);
  else if (body instanceof Blob) headers["content-length"] = String(body.size);
  else if (!body && WITHOUT_BODY.includes(request.method)) delete headers["content-length"];
  else if (!body) headers["content-length"] = "0";
  else if (!headers["content-length"]) headers["transfer-encoding"] = "chunked";
  return { method: request.method, target, headers, body };
}

/**
 * The request that follows a redirect.
 * @param {Message} message
 * @param {number} status
 * @param {string} location
 * @returns {Message}
 */
function redirected(message, status, location) {
  // Node reads a header as Latin-1, and a URL in one is UTF-8.
  const text = Buffer.from(location, "latin1").toString();
  if (!URL.canParse(text, message.target)) throw networkError("a redirect's URL is not valid");
  const { method, body } = message;
  const url = new URL(text, message.target);
  const becomesGet = status === 303 ? method !== "HEAD" : status < 303 && method === "POST";
  if (body instanceof ReadableStream && !becomesGet) {
    throw networkError("a streamed body cannot be sent again after a redirect");
  }
  const leavesOrigin = url.origin !== new URL(message.target).origin;
  const kept = Object.entries(message.headers).filter(
    ([name]) => !(becomesGet && ABOUT_BODY.test(name)) && !(leavesOrigin && CREDENTIALS.test(name)),
  );
  const next = { ...message, target: targetOf(url), headers: Object.fromEntries(kept) };
  return becomesGet ? { ...next, method: "GET", body: null } : next;
}

module.exports = { messageOf, redirected, requestOf };
