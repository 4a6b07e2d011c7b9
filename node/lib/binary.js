"use strict";

const { StormlessError } = require("./errors.js");

/** The path of the `stormless` binary. */
function findBinary() {
  if (process.env.STORMLESS_BINARY) return process.env.STORMLESS_BINARY;
  const name = `stormless-${process.platform}-${process.arch}`;
  try {
    return require.resolve(`${name}/stormless`);
  } catch {
    throw new StormlessError(
      `the package ${name}, which has the stormless binary, is not installed. Install it, without ` +
        "--omit=optional and with a lockfile that lists it, or set STORMLESS_BINARY",
    );
  }
}

module.exports = { findBinary };
