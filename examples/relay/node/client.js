// A program with no ML runtime, for which the server acts. It needs only relay.proto.
//
//   paceline serve --obs-dim 1 --act-dim 2 --steps 30000
//   npm install && node client.js 127.0.0.1:50051 ../../../src/paceline/wire/relay.proto
//
// A server beyond loopback is called with TLS. --tls FILE names a certificate to trust, in place of
// the public authorities. --allow-no-tls does without, on a network that you trust.
//
// The game: walkers start somewhere on a line, step left or right, and should reach its middle.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { parseArgs, promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const WALKERS = 64;
const REACH = 5;
const TIME_LIMIT = 20;

const options = { tls: { type: "string" }, "allow-no-tls": { type: "boolean" } };
const { values: flags, positionals } = parseArgs({ options, allowPositionals: true });
const [address, protoFile] = positionals;

function credentials() {
  if (flags.tls) return grpc.credentials.createSsl(readFileSync(flags.tls));
  const loopback = /^(localhost|127(\.\d+){3}|\[::1\]):\d+$/.test(address);
  return loopback || flags["allow-no-tls"] ? grpc.credentials.createInsecure() : grpc.credentials.createSsl();
}

const definition = protoLoader.loadSync(protoFile, { enums: String, longs: Number, defaults: true });
const { Relay } = grpc.loadPackageDefinition(definition).paceline.relay.v1;
const relay = new Relay(address, credentials(), { "grpc.enable_http_proxy": 0 });
const metadata = new grpc.Metadata();
if (process.env.PACELINE_TOKEN) metadata.set("authorization", `Bearer ${process.env.PACELINE_TOKEN}`);
const call = (method, request) => promisify(relay[method]).call(relay, request, metadata);

function floats(values) {
  const data = Buffer.alloc(4 * values.length);
  values.forEach((value, i) => data.writeFloatLE(value, 4 * i));
  return { dtype: "FLOAT32", shape: [values.length], data };
}

let episodes = 0;
function newWalker() {
  const side = Math.random() < 0.5 ? -1 : 1;
  return { episode: episodes++, step: 0, position: side * (1 + Math.floor(Math.random() * REACH)) };
}

function turnOf({ episode, step, position }) {
  const ending = position === 0 ? "TERMINATED" : step === TIME_LIMIT ? "TRUNCATED" : "OPEN";
  const rewards = step ? [{ value: -1 }] : [];
  return { episode, step, rewards, ending, observation: [floats([position])] };
}

const { server, policy } = await call("Join", { protocol: 1 });
const caller = { server, policy, client: randomUUID(), sequence: 0 };
const lengths = [];
let walkers = Array.from({ length: WALKERS }, newWalker);
let reply;
do {
  caller.sequence += 1;
  const turns = walkers.map(turnOf);
  reply = await call("Act", { caller, turns });
  walkers = walkers.map(({ episode, step, position }, i) => {
    if (turns[i].ending !== "OPEN") {
      lengths.push(step);
      return newWalker();
    }
    const goRight = reply.actions[i].leaves[0].data.readInt32LE(0) === 1;
    return { episode, step: step + 1, position: position + (goRight ? 1 : -1) };
  });
} while (reply.intake !== "FINISHED");
relay.close();

const mean = (values) => (values.reduce((a, b) => a + b) / values.length).toFixed(1);
console.log(`Steps to the middle: ${mean(lengths.slice(0, 200))} at first, ${mean(lengths.slice(-200))} at last`);
