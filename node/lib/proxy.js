// Finds the proxy, and hands one request to it.
"use strict";

const http = require("node:http");
const { pipeline } = require("node:stream/promises");
const { addressOf } = require("./child.js");
const { afterNextPoll, agentFor } = require("./connections.js");
const { StormlessError } = require("./errors.js");

/**
 * @typedef {object} Message
 * @property {string} method
 * @property {string} target A whole URL, or the path of one of the proxy's own routes.
 * @property {Record<string, string>} headers
 * @property {Uint8Array | Blob | ReadableStream<Uint8Array> | null} body
 * @property {AbortSignal | null} [signal]
 * @property {boolean} [isHandedOver] Set once the proxy may have got any of it.
 */

/** STORMLESS_PROXY as `unix:PATH` or `HOST:PORT`, if it is set. */
function sharedAddress() {
  const text = process.env.STORMLESS_PROXY?.trim();
  if (!text || text.startsWith("unix:")) return text?.replace("unix://", "unix:") || undefined;
  const [, host, port] = /^(?:http:\/\/)?(?:([^/@ ]*):)?(\d{1,5})\/?$/.exec(text) ?? [];
  if (!(Number(port) > 0 && Number(port) < 65536)) {
    throw new StormlessError("STORMLESS_PROXY must be unix:PATH or HOST:PORT");
  }
  return `${host || "127.0.0.1"}:${port}`;
}

/**
 * The chunks of a body that must have `length` bytes, if that is finite. The chunk that completes it
 * waits until the stream has ended, or a body that is too long would be applied cut short.
 * @param {ReadableStream<Uint8Array>} stream
 * @param {number} length
 */
async function* counted(stream, length) {
  const held = [];
  for await (const chunk of stream) {
    length -= Buffer.byteLength(chunk);
    if (length < 0) break;
    if (length > 0) yield chunk;
    else held.push(chunk);
  }
  if (length !== 0 && length !== Infinity) throw new Error("the body does not have the length of its Content-Length");
  yield* held;
}

/**
 * @param {string} address
 * @param {Message} message
 * @returns {Promise<http.IncomingMessage>}
 */
function exchange(address, message) {
  const { method, target, headers, body, signal } = message;
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    // As a list, the headers are written without being copied first.
    const lines = ["host", "stormless"];
    for (const name in headers) lines.push(name, headers[name]);
    const request = http.request({ agent: agentFor(address), method, path: target, headers: lines });
    /** @type {http.IncomingMessage | undefined} */
    let response;
    const abort = () => {
      reject(signal?.reason);
      (response ?? request).destroy();
    };
    signal?.addEventListener("abort", abort);
    request.on("close", () => {
      signal?.removeEventListener("abort", abort);
      if (!response) reject(new Error("the proxy gave no response"));
    });
    request.on("error", reject);
    request.on("response", (incoming) => resolve((response = incoming)));
    // A stream is left untouched until there is a connection, so that another proxy can take it.
    const write = () => {
      message.isHandedOver = true;
      if (!body || body instanceof Uint8Array) return request.end(body);
      const length = Number(headers["content-length"] ?? Infinity);
      if (length > 0) request.flushHeaders();
      return pipeline(counted(body instanceof Blob ? body.stream() : body, length), request).catch(reject);
    };
    request.on("socket", (socket) => {
      if (socket.connecting) socket.once("connect", write);
      else if (!socket.destroyed) write();
    });
  });
}

/** The proxy for one set of settings. */
class Proxy {
  /** @type {import("./child.js").Command | undefined} */
  #command;
  #address = sharedAddress();

  /**
   * @param {import("./settings.js").Settings} settings
   * @param {boolean} hasPauses
   */
  constructor(settings, hasPauses) {
    if (this.#address) settings.checkForSharedProxy();
    else this.#command = settings.command(hasPauses);
    /** The deadline that each request must carry, since the proxy was not started with it. */
    this.deadline = this.#address ? settings.options.deadline : undefined;
  }

  /**
   * Resolves at the response's head. A child that cannot be reached is started again.
   * @param {Message} message
   */
  async send(message) {
    await afterNextPoll();
    const address = this.#address ?? (await this.#start(message.signal));
    try {
      return await exchange(address, message);
    } catch (error) {
      const isUnreachable = Object(error).syscall === "connect" && !message.isHandedOver;
      if (!isUnreachable || !this.#command) throw error;
      return exchange(await this.#start(message.signal, address), message);
    }
  }

  /**
   * @param {AbortSignal | null | undefined} signal
   * @param {string} [unreachable]
   * @returns {Promise<string>}
   */
  #start(signal, unreachable) {
    const command = /** @type {import("./child.js").Command} */ (this.#command);
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const abort = () => reject(signal?.reason);
      signal?.addEventListener("abort", abort);
      addressOf(command, unreachable)
        .then((address) => resolve((this.#address = address)), reject)
        .finally(() => signal?.removeEventListener("abort", abort));
    });
  }
}

exports.Proxy = Proxy;
