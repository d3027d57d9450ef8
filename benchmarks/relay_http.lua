-- wrk's script for relay_http.py. Each thread has one connection, so it knows which request a reply
-- answers. It takes turns: a decision under a fresh id, then the reward of an earlier one.
local LATE = 16 -- of a connection's decisions, which is about 500 of all
local threads = 0

function setup(thread)
  threads = threads + 1
  thread:set("number", threads)
end

function init(args)
  prefix, visits, made, rewarded, clicks = number .. "-", {}, 0, 0, {}
  for line in io.lines(args[1]) do -- the rest of a request's JSON, then a tab and each row's click rate
    local body, rates = line:match("(.*)\t(.*)")
    local visit = { body = body, rates = {} }
    for rate in rates:gmatch("%S+") do table.insert(visit.rates, tonumber(rate)) end
    table.insert(visits, visit)
  end
  math.randomseed(number)
end

local function post(path, id, rest)
  local body = '{"id":"' .. prefix .. id .. '",' .. rest
  return wrk.format("POST", path, { ["Content-Type"] = "application/json" }, body)
end

-- wrk calls this once more than it sends, so only replies move the counts.
function request()
  if made - rewarded > LATE then
    return post("/v1/reward", rewarded, '"reward":' .. clicks[rewarded] .. "}")
  end
  visit = visits[math.random(#visits)]
  return post("/v1/decide", made, visit.body)
end

function response(status, headers, body)
  if made - rewarded > LATE then
    clicks[rewarded], rewarded = nil, rewarded + 1
  else
    local action = tonumber(body:match('"action":(%d+)') or 0)
    clicks[made], made = math.random() < visit.rates[action + 1] and 1 or 0, made + 1
  end
end
