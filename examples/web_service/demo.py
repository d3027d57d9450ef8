"""Starts a server and the web service with two workers, and sends it simulated visitors.

The shop's rule decides at first. Then a policy beats it in a trial, and takes over.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

import paceline

HERE = Path(__file__).resolve().parent
REPORT_EVERY = 500


def call(address: str, method: str, path: str, body: Any = None) -> Any:
    """Each call has a connection of its own, so either worker may get it."""
    with closing(HTTPConnection(address)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request(method, path, data, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(f"{path}: {reply.read().decode()}")
        return json.load(reply)


def visit(shop: str, random: np.random.Generator) -> tuple[str, float, float]:
    """One visitor. Returns the decision's id, its chance of a click, and the rule's chance."""
    visitor, offers = random.normal(size=2), random.normal(size=(random.integers(3, 9), 3))
    (thrift, taste), (rating, price, sport) = visitor, offers.T
    appeal = 0.5 * rating - (0.6 + 0.4 * thrift) * price + 0.8 * taste * sport
    chances = 1 / (1 + np.exp(2.5 - appeal))
    reply = call(shop, "POST", "/offer", {"visitor": visitor.tolist(), "offers": offers.tolist()})
    if random.random() < chances[reply["choice"]]:
        call(shop, "POST", f"/click/{reply['id']}")
    return reply["id"], chances[reply["choice"]], chances[rating.argmax()]


@contextmanager
def web_service(server: paceline.Server) -> Iterator[str]:
    """Runs service.py, and gives its address once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    flags = ["--app-dir", HERE, "--port", str(port), "--workers", "2", "--log-level", "warning"]
    command = [sys.executable, "-m", "uvicorn", "service:app", *flags]
    with subprocess.Popen(command, env=os.environ | {"PACELINE_ADDRESS": server.address}) as shop:
        try:
            while shop.poll() is None and not listens(host, port):
                time.sleep(0.1)
            yield f"{host}:{port}"
        finally:
            shop.terminate()


def listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--visitors", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="the run's folder")
    args = parser.parse_args()

    free_ports = {"address": "127.0.0.1:0", "http_address": "127.0.0.1:0"}
    options = {"out": args.out, "seed": args.seed, "quiet": True, **free_ports}
    random = np.random.default_rng(args.seed)
    with paceline.Server(config=HERE / "server.toml", **options) as server:
        with web_service(server) as shop:
            print(f"The status page is at http://{server.http_address}/\n")
            print("Visitors  Release  Click rate  The rule's")
            for count in range(REPORT_EVERY, args.visitors + 1, REPORT_EVERY):
                ids, *chances = zip(
                    *(visit(shop, random) for _ in range(REPORT_EVERY)), strict=True
                )
                ours, rule = np.mean(chances, axis=1)
                release = "rule" if server.released_version < 0 else server.released_version
                print(f"{count:8,}{release:>9}{ours:12.1%}{rule:12.1%}", flush=True)
        print("\nThe last decision:", call(server.http_address, "GET", f"/v1/decisions/{ids[-1]}"))
        subprocess.run([sys.executable, "-m", "paceline", "status", server.address], check=True)


if __name__ == "__main__":
    main()
