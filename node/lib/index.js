"use strict";

const { StormlessError, UnknownOutcome } = require("./errors.js");
const { createFetch } = require("./fetch.js");

module.exports = { createFetch, StormlessError, UnknownOutcome };
