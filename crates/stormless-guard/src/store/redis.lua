-- Every operation on one key's record, atomically. ARGV is the operation, then its arguments.
local record, claimed, operation, token = KEYS[1], KEYS[3], ARGV[1], ARGV[2]
-- Without this mark the server has lost its keys, and each of them would run again.
if redis.call("GET", KEYS[2]) ~= "1" then
    return redis.error_reply("LOST it was emptied or upgraded under this guard; restart the guard to accept that")
end

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function after(millis)
    return string.format("%.0f", now + millis)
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

if operation == "claim" then
    if found[1] and (found[2] == "running" or tonumber(found[3]) > now) then
        return 0
    end
    -- HSET comes first: a server that is out of memory refuses only a script's first write.
    local state, ends = ARGV[4], after(ARGV[3])
    redis.call("HSET", record, "token", token, "state", state, "request", ARGV[5], "claimed_at", after(0), "ends_at", ends)
    redis.call("HDEL", record, "answer")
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
elseif operation == "release" then
    redis.call("DEL", record)
    redis.call("SREM", claimed, record)
end
return 1
