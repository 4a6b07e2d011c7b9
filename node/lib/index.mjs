// Both kinds of module get the same classes, so that `instanceof` works across them.
export { createFetch, StormlessError, UnknownOutcome } from "./index.js";
