-- Operations on keys' records, all in one atomic step.
--
-- KEYS: the format, the claimed set, the doubtful set, the history, and then one record for each operation.
-- ARGV: the id of the store that the guard opened, and then six values for each operation: its name,
-- a token, milliseconds, a state, a request or a response, and the token that a replacement expects.
--
-- An operator's tool gives an empty store id. So does a user whose ACL does not cover the doubtful set
-- and the history, and those two keys are then left out.
local call, store_id, claimed = redis.call, ARGV[1], KEYS[2]
local count = (#ARGV - 1) / 6
local doubtful = #KEYS - count == 4 and KEYS[3]
-- Without these marks the server has lost its keys, and each of them would run again.
if call("GET", KEYS[1]) ~= "1" or (store_id ~= "" and call("HGET", KEYS[4], "id") ~= store_id) then
    return redis.error_reply("LOST it is not the store that this guard opened")
end

local time = call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Formatting is slow, and a batch has only a few different times.
local times = {}
local function after(millis)
    times[millis] = times[millis] or string.format("%.0f", now + millis)
    return times[millis]
end

-- Whether the present operation has changed its record. Redis undoes nothing after an error.
local has_written = false

-- The records that join and leave the claimed set. One command for each list is much cheaper than one
-- for each record, and a batch has no record twice.
local joining, leaving = {}, {}
local function update_claimed()
    if joining[1] then
        call("SADD", claimed, unpack(joining))
    end
    if leaving[1] then
        call("SREM", claimed, unpack(leaving))
    end
end

-- Whether no claim of this batch has a record yet, so that none needs to be read.
local are_claims_new = false
local NO_RECORD = {}

local function apply(record, operation, token, millis, state, text, old_token)
    if operation == "trim" then
        return doubtful and call("ZREMRANGEBYSCORE", doubtful, "-inf", after(0)) or 0
    end

    if operation == "get" then
        local found = call("HMGET", record, "token", "request", "claimed_at", "state", "answer", "ends_at")
        if not found[1] then
            return false
        end
        found[7] = tonumber(found[6]) <= now and 1 or 0
        return found
    end

    local found = operation == "claim" and are_claims_new and NO_RECORD or call("HMGET", record, "token", "state", "ends_at")

    if operation == "claim" or operation == "replace" then
        local is_present = found[1] and (found[2] == "running" or tonumber(found[3]) > now)
        if operation == "claim" and is_present then
            return 0
        elseif operation == "replace" and not (is_present and found[2] == "done" and found[1] == old_token) then
            return 0
        end
        -- HSET comes first: a server that is out of memory refuses only a script's first write.
        call("HSET", record, "token", token, "state", state, "request", text, "claimed_at", after(0), "ends_at", after(millis))
        has_written = true
        if found[1] then
            call("HDEL", record, "answer")
            call("PERSIST", record)
            if doubtful then
                call("ZREM", doubtful, record)
            end
        end
        if state == "running" then
            joining[#joining + 1] = record
        else
            call("PEXPIREAT", record, after(millis))
        end
        return 1
    end

    if found[1] ~= token or found[2] ~= "running" then
        return 0
    elseif operation == "renew" then
        call("HSET", record, "ends_at", after(millis))
    elseif operation == "finish" then
        call("HSET", record, "state", "done", "answer", text, "ends_at", after(millis))
        has_written = true
        call("PEXPIREAT", record, after(millis))
        leaving[#leaving + 1] = record
        local status = (text:byte(1) or 0) * 256 + (text:byte(2) or 0)
        if doubtful and (status >= 500 or status == 307 or status == 308 or status == 408 or status == 429) then
            call("ZADD", doubtful, after(millis), record)
        end
    elseif operation == "release" then
        call("DEL", record)
        leaving[#leaving + 1] = record
    end
    return 1
end

if count == 1 then
    local result = apply(KEYS[#KEYS], unpack(ARGV, 2))
    update_claimed()
    return result
end

local first, claims = #KEYS - count, {}
for index = 1, count do
    if ARGV[index * 6 - 4] == "claim" then
        claims[#claims + 1] = KEYS[first + index]
    end
end
-- An ACL may not allow EXISTS.
are_claims_new = claims[2] and redis.pcall("EXISTS", unpack(claims)) == 0

-- In a batch, an operation that fails before it has written gets -1, and the others go on. A later
-- failure is one of the sets that all records share, so it fails them all.
local results = {}
for index = 1, count do
    has_written = false
    local is_ok, result = pcall(apply, KEYS[first + index], unpack(ARGV, index * 6 - 4, index * 6 + 1))
    if has_written and not is_ok then
        update_claimed()
        error(result)
    end
    results[index] = is_ok and result or -1
end
update_claimed()
return results
