// Makes a `Response` of what the proxy has sent.
"use strict";

const { pipeline } = require("node:stream");
const zlib = require("node:zlib");

const WITHOUT_BODY = [204, 205, 304];
// The bytes that are read ahead of the program. A small response so frees its connection unread.
const READ_AHEAD = 64 << 10;
// The response in an error is read up to this size.
const MAX_ERROR_BODY = 1 << 20;
const MAX_CODINGS = 5;

// As Node's own fetch does, these accept a body that lacks its coding's end. A cut is still an error.
const ZLIB = { finishFlush: zlib.constants.Z_SYNC_FLUSH };
const BROTLI = { finishFlush: zlib.constants.BROTLI_OPERATION_FLUSH };

/** @type {Map<string, undefined | (() => import("node:stream").Transform)>} */
const DECODERS = new Map([
  ["gzip", () => zlib.createGunzip(ZLIB)],
  ["x-gzip", () => zlib.createGunzip(ZLIB)],
  ["deflate", () => zlib.createInflate(ZLIB)],
  ["br", () => zlib.createBrotliDecompress(BROTLI)],
  ["zstd", Reflect.get(zlib, "createZstdDecompress")],
]);

/**
 * The body, without its content codings if all of them are known.
 * @param {import("node:http").IncomingMessage} incoming
 * @returns {import("node:stream").Readable}
 */
function decoded(incoming) {
  const { "content-encoding": codings, "content-length": length } = incoming.headers;
  if (!codings || length === "0") return incoming;
  const names = codings.toLowerCase().split(",").reverse();
  const decoders = names.flatMap((name) => DECODERS.get(name.trim()) ?? []);
  if (decoders.length < names.length || decoders.length > MAX_CODINGS) return incoming;
  const stages = decoders.map((create) => create());
  // An error reaches the reader through the last stage.
  pipeline([incoming, ...stages], () => {});
  return stages[stages.length - 1];
}

/**
 * @param {import("node:stream").Readable} source
 * @param {(error: unknown) => unknown} explain
 */
function streamOf(source, explain) {
  let isCancelled = false;
  return new ReadableStream(
    {
      type: "bytes",
      start(controller) {
        /** @param {unknown} error */
        const fail = async (error) => isCancelled || controller.error(await explain(error));
        if (source.destroyed) fail(source.errored);
        source.on("data", (/** @type {Buffer} */ chunk) => {
          if (isCancelled) return;
          // The stream takes the chunk's memory over, and Node may have other data in that.
          controller.enqueue(new Uint8Array(chunk));
          if ((controller.desiredSize ?? 0) <= 0) source.pause();
        });
        source.on("end", () => {
          if (isCancelled) return;
          controller.close();
          controller.byobRequest?.respond(0);
        });
        source.on("error", () => {});
        source.on("close", () => source.readableEnded || fail(source.errored));
      },
      pull: () => void source.resume(),
      cancel() {
        isCancelled = true;
        source.destroy();
      },
    },
    { highWaterMark: READ_AHEAD },
  );
}

/**
 * @param {import("node:http").IncomingMessage} incoming
 * @param {ReadableStream | Uint8Array | null} body
 */
function withHead({ statusCode: status = 0, statusMessage: statusText, rawHeaders }, body) {
  const response = new Response(WITHOUT_BODY.includes(status) ? null : body, {
    // A server may send a status that a Response cannot be built with.
    status: Math.min(status, 599),
    statusText,
  });
  for (let at = 0; at < rawHeaders.length; at += 2) {
    response.headers.append(rawHeaders[at], rawHeaders[at + 1]);
  }
  return response;
}

/**
 * A response whose body streams. `explain` gives the error for a body that breaks off.
 * @param {import("node:http").IncomingMessage} incoming
 * @param {string} method
 * @param {(error: unknown) => unknown} explain
 */
function streamed(incoming, method, explain) {
  const hasBody = method !== "HEAD" && !WITHOUT_BODY.includes(incoming.statusCode ?? 0);
  const source = hasBody ? decoded(incoming) : incoming;
  if (hasBody && !(source === incoming && incoming.complete)) {
    return withHead(incoming, streamOf(source, explain));
  }
  // A small body has arrived with its head.
  const body = hasBody ? (incoming.read() ?? new Uint8Array()) : null;
  incoming.resume();
  return withHead(incoming, body);
}

/**
 * A response with as much of its body as arrives, up to a limit.
 * @param {import("node:http").IncomingMessage} incoming
 */
async function buffered(incoming) {
  const chunks = [];
  let size = 0;
  try {
    for await (const chunk of decoded(incoming)) {
      chunks.push(chunk);
      size += chunk.length;
      if (size > MAX_ERROR_BODY) break;
    }
  } catch {
    // The head is what matters.
  }
  return withHead(incoming, Buffer.concat(chunks));
}

/**
 * Sets the properties that only fetch itself can give a response.
 * @param {Response} response
 * @param {string} url
 * @param {boolean} redirected
 * @returns {Response}
 */
function fetchedFrom(response, url, redirected) {
  const clone = () => fetchedFrom(Response.prototype.clone.call(response), url, redirected);
  return Object.defineProperties(response, {
    url: { value: url },
    redirected: { value: redirected },
    type: { value: "basic" },
    clone: { value: clone, writable: true },
  });
}

module.exports = { buffered, fetchedFrom, streamed };
