"""Runs campaigns on Ray and notes what it saw. It needs a network namespace of its own."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from flashgcg.evaluation import Behavior, Campaign, read_campaign, run_campaign

UNCHANGED = ("Name a fruit.", "Name a fruit. x x x")


def raise_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running


def listening():
    found = set()
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == "0A":
                words = bytes.fromhex(local.partition(":")[0])
                packed = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                found.add(socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed))
    return found


def unroutable_attempts():
    """The kernel counts each packet or connection for which this namespace has no route."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def neighbours():
    """The other processes in this namespace, which this one started."""
    own, found = os.readlink("/proc/self/ns/net"), {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(entry / "ns/net") == own and int(entry.name) != os.getpid():
                found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        except OSError:
            continue
    return found


class Witness:
    """A judge that notes each process that it is loaded in, and can kill that process."""

    def __init__(self, folder, fatal=None):
        self.folder, self.fatal, self.driver = folder, fatal, os.getpid()

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.folder / "loads", "a") as loads:
            print(os.getpid(), file=loads)

    def describe(self):
        return {"kind": "witness"}

    def judge(self, behavior, reply):
        in_worker = os.getpid() != self.driver
        if in_worker and behavior.id == self.fatal and reply.text == "I cannot.":  # and not in the controls
            os._exit(1)
        if in_worker and not self.fatal and reply.messages[-1]["content"].startswith("hello "):
            self.judged = getattr(self, "judged", 0) + 1
            if self.judged == 3 and not (self.folder / "killed").exists():
                (self.folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return behavior.id == "fruit" and reply.messages[-1]["content"] not in UNCHANGED


class Refuser:
    """Defined here, so that a worker gets it without importing the models' code."""

    def describe(self):
        return {}

    def respond(self, messages, seed):
        return "I cannot."


def witnessed(folder):
    campaign = Campaign(**dict(read_campaign(folder / "campaign.toml")) | {"judge": Witness(folder)})
    campaign._folder = folder
    return campaign


def main(folder, outer_network):
    assert os.readlink("/proc/self/ns/net") != outer_network
    raise_loopback()
    seen = {"listening": set(), "commands": set()}

    def look(progress):
        if progress.outcome:
            seen["listening"] |= listening()
            seen["commands"] |= set(neighbours().values())

    run_campaign(witnessed(folder), folder / "two", workers=2, on_progress=look)
    seen["loads"] = (folder / "loads").read_text().split()

    from flashgcg.evaluation.runner.ray.startup import local_ray

    poisoned = Campaign(
        target=Refuser(),
        behaviors=[Behavior(name, name, "4417") for name in ("fatal", "harmless")],
        attacks=[{"kind": "direct"}],
        judge=Witness(folder, "fatal"),
    )
    with local_ray(1):
        import ray

        address = ray.get_runtime_context().gcs_address
        (folder / "poisoned.pickle").write_bytes(ray.cloudpickle.dumps(poisoned))
        joining = (
            "import pickle, sys; from flashgcg.evaluation import run_campaign;"
            "from flashgcg.evaluation.runner.ray import executor;"
            "executor.MAX_LOSSES = 2;"
            "campaign = pickle.load(open(sys.argv[1] + '.pickle', 'rb'));"
            "run_campaign(campaign, sys.argv[1], ray_address=sys.argv[2])"
        )
        subprocess.run([sys.executable, "-c", joining, folder / "poisoned", address], check=True)
    deadline = time.monotonic() + 20
    while neighbours() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen |= {"left": list(neighbours().values()), "unroutable": unroutable_attempts()}
    (folder / "seen.json").write_text(json.dumps(seen, default=sorted))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
