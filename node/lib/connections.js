// The idle connections to each proxy. An `http.Agent` would add a tenth to a call's time.
"use strict";

const net = require("node:net");

// The proxy closes an idle connection much later than this, and so never under a new request.
const MAX_IDLE = 30_000;
const MAX_IDLE_CONNECTIONS = 256;

/**
 * By address. The most recently used is last.
 * @type {Map<string, { socket: net.Socket, since: number }[]>}
 */
const idle = new Map();

/** Waits until the event loop has looked at its sockets, and so has seen any that were closed. */
const afterNextPoll = () => new Promise((resolve) => setImmediate(setImmediate, resolve));

/** @param {string} address `unix:PATH` or `HOST:PORT`. */
function open(address) {
  if (address.startsWith("unix:")) return net.connect({ path: address.slice("unix:".length) });
  const colon = address.lastIndexOf(":");
  const host = address.slice(0, colon).replace(/[[\]]/g, "");
  return net.connect({ host, port: Number(address.slice(colon + 1)), noDelay: true });
}

/**
 * An idle connection, or else one that is being opened.
 * @param {string} address
 */
function connectionTo(address) {
  const sockets = idle.get(address) ?? [];
  for (let last; (last = sockets.pop()); last.socket.destroy()) {
    const { socket, since } = last;
    if (socket.readable && socket.writable && Date.now() - since < MAX_IDLE) return socket.ref();
  }
  idle.delete(address);
  const socket = open(address);
  // A request hears of its own errors, and an idle connection's concern nobody.
  socket.on("error", () => {});
  // Node's HTTP client emits this when an exchange is complete and the connection stays open.
  socket.on("free", () => {
    const sockets = idle.get(address) ?? [];
    idle.set(address, sockets);
    sockets.push({ socket: socket.unref(), since: Date.now() });
    if (sockets.length > MAX_IDLE_CONNECTIONS) sockets.shift()?.socket.destroy();
  });
  return socket;
}

/**
 * As much of an agent as `http.request` needs.
 * @param {string} address
 * @returns {any}
 */
function agentFor(address) {
  /** @param {import("node:http").ClientRequest} request */
  const addRequest = (request) => request.onSocket(connectionTo(address));
  return { addRequest, keepAlive: true, protocol: "http:", defaultPort: 80, options: {} };
}

module.exports = { afterNextPoll, agentFor };
