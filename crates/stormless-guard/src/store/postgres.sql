-- The key store of the stormless guard, format 1.
-- The guard's role needs SELECT on stormless_format, and SELECT, INSERT, UPDATE and DELETE on
-- stormless_keys.

CREATE TABLE stormless_format (version bigint NOT NULL);
INSERT INTO stormless_format VALUES (1);

CREATE TABLE stormless_keys (
    id bytea PRIMARY KEY,
    token bytea NOT NULL,
    state text NOT NULL,
    claimed_at timestamptz NOT NULL,
    ends_at timestamptz NOT NULL,
    request text NOT NULL,
    answer bytea
);
CREATE INDEX stormless_keys_by_expiry ON stormless_keys (ends_at) WHERE state <> 'running';
CREATE INDEX stormless_keys_claimed ON stormless_keys (id) WHERE state = 'running';
-- The answers that leave a write in doubt: those that start with 307, 308, 408, 429, or 500 and up.
CREATE INDEX stormless_keys_doubtful ON stormless_keys (id)
    WHERE (substr(answer, 1, 2) >= '\x01f4' OR substr(answer, 1, 2) IN ('\x0133', '\x0134', '\x0198', '\x01ad'));

-- When the store may last have lost records. The guard's role needs SELECT and UPDATE on it.
CREATE TABLE IF NOT EXISTS stormless_history (store_id text PRIMARY KEY, location text, lost_at timestamptz);
INSERT INTO stormless_history (store_id)
    SELECT random()::text || random()::text WHERE NOT EXISTS (SELECT FROM stormless_history);
