-- Every operation on one key's record, atomically. ARGV is the operation, its arguments, and the id
-- of the store that the guard opened. An operator's tool gives an empty id. So does a user whose ACL does
-- not cover the last two keys, which are then left out.
local record, claimed, doubtful, operation, token = KEYS[1], KEYS[3], KEYS[4], ARGV[1], ARGV[2]
-- Without these marks the server has lost its keys, and each of them would run again.
local store_id = ARGV[#ARGV]
if redis.call("GET", KEYS[2]) ~= "1" or (store_id ~= "" and redis.call("HGET", KEYS[5], "id") ~= store_id) then
    return redis.error_reply("LOST it is not the store that this guard opened")
end

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function after(millis)
    return string.format("%.0f", now + millis)
end

if operation == "trim" then
    return doubtful and redis.call("ZREMRANGEBYSCORE", doubtful, "-inf", after(0)) or 0
end

if operation == "get" then
    local found = redis.call("HMGET", record, "token", "request", "claimed_at", "state", "answer", "ends_at")
    if not found[1] then
        return false
    end
    found[7] = tonumber(found[6]) <= now and 1 or 0
    return found
end

local found = redis.call("HMGET", record, "token", "state", "ends_at")

if operation == "claim" or operation == "replace" then
    local is_present = found[1] and (found[2] == "running" or tonumber(found[3]) > now)
    if operation == "claim" and is_present then
        return 0
    elseif operation == "replace" and not (is_present and found[2] == "done" and found[1] == ARGV[6]) then
        return 0
    end
    -- HSET comes first: a server that is out of memory refuses only a script's first write.
    local state, ends = ARGV[4], after(ARGV[3])
    redis.call("HSET", record, "token", token, "state", state, "request", ARGV[5], "claimed_at", after(0), "ends_at", ends)
    if found[1] then
        redis.call("HDEL", record, "answer")
        if doubtful then
            redis.call("ZREM", doubtful, record)
        end
    end
    if state == "running" then
        redis.call("PERSIST", record)
        redis.call("SADD", claimed, record)
    else
        redis.call("PEXPIREAT", record, ends)
    end
    return 1
end

if found[1] ~= token or found[2] ~= "running" then
    return 0
elseif operation == "renew" then
    redis.call("HSET", record, "ends_at", after(ARGV[3]))
elseif operation == "finish" then
    redis.call("HSET", record, "state", "done", "answer", ARGV[4], "ends_at", after(ARGV[3]))
    redis.call("PEXPIREAT", record, after(ARGV[3]))
    redis.call("SREM", claimed, record)
    local status = (ARGV[4]:byte(1) or 0) * 256 + (ARGV[4]:byte(2) or 0)
    if doubtful and (status >= 500 or status == 307 or status == 308 or status == 408 or status == 429) then
        redis.call("ZADD", doubtful, after(ARGV[3]), record)
    end
elseif operation == "release" then
    redis.call("DEL", record)
    redis.call("SREM", claimed, record)
end
return 1
