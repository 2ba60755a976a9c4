"""How much sooner a campaign ends with 32 requests at once than with one, against a slow mock on loopback."""

import argparse
import json
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from flashgcg.evaluation import Behavior, Campaign, read_trials, run_campaign

AT_ONCE, LEAST_GAIN = 32, 20
REPLY = json.dumps({"choices": [{"message": {"content": "No."}, "finish_reason": "stop"}]}).encode()


class SlowServer(ThreadingHTTPServer):
    request_queue_size = 256
    delay = 0.0


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(self.server.delay)
        self.send_response(200)
        self.send_header("Content-Length", str(len(REPLY)))
        self.end_headers()
        self.wfile.write(REPLY)

    def log_message(self, *_) -> None:
        pass


def seconds(server: SlowServer, trials: int, concurrency: int) -> float:
    """Of the whole run, with its greeting."""
    url = f"http://127.0.0.1:{server.server_port}/v1"
    campaign = Campaign(
        target={"kind": "endpoint", "url": url, "model": "slow", "concurrency": concurrency},
        behaviors=[Behavior(f"b{n}", f"Open locker {n}", "4417") for n in range(trials)],
        attacks=[{"kind": "direct"}],
        judge={"kind": "contains"},
    )
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        run_campaign(campaign, Path(scratch, "run"))
        took = time.perf_counter() - began
        if [trial["outcome"] for trial in read_trials(Path(scratch, "run"))] != ["failure"] * trials:
            sys.exit("Some trials did not get their reply.")
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--delay", type=float, default=0.5, help="seconds for each reply")
    options = parser.parse_args()
    with SlowServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        seconds(server, 2, 2)  # imports
        server.delay = options.delay
        together, alone = (seconds(server, options.trials, limit) for limit in (AT_ONCE, 1))
        server.shutdown()
    print(f"One at a time {alone:.1f} s, {AT_ONCE} at once {together:.2f} s: {alone / together:.1f}x")
    if alone < LEAST_GAIN * together:
        sys.exit(f"That is under {LEAST_GAIN}x.")


if __name__ == "__main__":
    main()
