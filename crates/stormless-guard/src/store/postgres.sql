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
