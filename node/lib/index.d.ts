export interface Options {
  /** The configuration file. Default: ./stormless.toml, if there is one. */
  config?: string | URL;
  /**
   * The preset for every URL that the file does not cover. Use such a fetch for that one API, since
   * a preset may declare POSTs safe to repeat.
   */
  preset?: string;
  /** The milliseconds for a whole call, with its retries. Default: 30,000. */
  deadline?: number;
  /** "sqlite:PATH" or "postgres://...". */
  journal?: string;
  /** A PEM file with the certificates to trust, in place of Node's. */
  caFile?: string | URL;
  /** A PEM file with the certificate chain to present. */
  clientCert?: string | URL;
  /** That certificate's key, if it is in a file of its own. */
  clientKey?: string | URL;
  /** The http:// URL of a forward proxy for https. Default: HTTPS_PROXY, with NO_PROXY. */
  proxy?: string | URL;
}

/** A write that has ended. */
export interface JournalEntry {
  id: string;
  /** `answered` includes a refusal, such as a 400. `failed` means that it was not applied. */
  state: "answered" | "applied" | "failed";
  attempts: number;
  /** The status of its last response. */
  status: number | null;
  /** The stored response, unless it has failed. */
  response: Response | null;
}

export interface Fetch {
  (input: string | URL | Request, init?: RequestInit): Promise<Response>;
  /** Waits until a journal's entry has ended. It rejects with `UnknownOutcome` if that is how. */
  waitFor(journalId: string, options?: { signal?: AbortSignal }): Promise<JournalEntry>;
}

/** Returns a `fetch` whose calls go through a stormless proxy, which starts on first use. */
export function createFetch(options?: Options): Fetch;

/** The write may or may not have been applied. Do not send it again as a new write. */
export class UnknownOutcome extends Error {
  constructor(
    message: string,
    details?: Partial<Pick<UnknownOutcome, "key" | "firstSent" | "journalId" | "response" | "cause">>,
  );
  /** The `UnknownOutcome` that `error` is, or that an SDK has wrapped in it. */
  static find(error: unknown): UnknownOutcome | undefined;
  /** The write's idempotency key, if it has one. */
  readonly key: string | null;
  /** When it was first sent. This is null only in the error from `waitFor`. */
  readonly firstSent: Date | null;
  /** Its entry in the journal, if that is known. */
  readonly journalId: string | null;
  /** The last response, if there was one. */
  readonly response: Response | null;
  /** The abort's reason or the connection's error, if that is what left it unknown. */
  cause?: unknown;
}

/** The proxy cannot start, or a setting or a request cannot be used. Nothing was sent. */
export class StormlessError extends Error {}
