// A shop that lets a Paceline server choose its offers, over HTTP. It needs Node 20 and no packages.
//
//   paceline serve --obs-dim 2 --act-dim 3 --algo bandit --default-reward 0 \
//       --http-address 127.0.0.1:8080
//   node client.js http://127.0.0.1:8080
//
// Open the same address in a browser to watch. If the server has a token, set PACELINE_TOKEN.
// For https with a certificate of your own, name its file in NODE_EXTRA_CA_CERTS.
const [server = "http://127.0.0.1:8080", visits = "10000"] = process.argv.slice(2);
const VISITORS_AT_ONCE = 8;

const headers = { "Content-Type": "application/json" };
if (process.env.PACELINE_TOKEN) headers.Authorization = `Bearer ${process.env.PACELINE_TOKEN}`;

async function post(route, body) {
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(new URL(route, server), { ...request, signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(`${route} answered ${response.status}: ${await response.text()}`);
  return response.json();
}

// The shop's present rule shows everyone its best seller.
const rule = () => 0;

// The shop does not know this: each of the other two offers suits one kind of visitor.
function clickChance([age, basket], offer) {
  return [0.3, age > 0 ? 0.7 : 0.1, basket > 0 ? 0.7 : 0.1][offer];
}

async function visit() {
  const id = crypto.randomUUID();
  const observation = [2 * Math.random() - 1, 2 * Math.random() - 1];
  const { action } = await post("/v1/decide", { id, observation, rule_action: rule(observation) });
  const click = Number(Math.random() < clickChance(observation, action));
  // Any process that knows the id may send this, and much later.
  await post("/v1/reward", { id, reward: click });
  return click;
}

async function main() {
  const clicks = [];
  while (clicks.length < Number(visits)) {
    clicks.push(...(await Promise.all(Array.from({ length: VISITORS_AT_ONCE }, visit))));
  }
  const rate = (some) => (some.reduce((a, b) => a + b) / some.length).toFixed(2);
  console.log(`Clicks a visit: ${rate(clicks.slice(0, 300))} at first, ${rate(clicks.slice(-1000))} at last`);
}

main().catch((error) => {
  console.error(error.cause?.message ?? error.message);
  process.exitCode = 1;
});
