"""Train across hosts that are network namespaces of this machine, joined by a slow link. Needs Linux, root, iproute2.

    python benchmarks/hosts.py                                     2 hosts, then 4, at 1 Gbit/s
    python benchmarks/hosts.py --hosts 2 --ranks-per-host 2 --mbit 500

Each host runs its own `torchrun --nnodes`. The namespaces are joined only to each other, and are removed at the end.
Every contender takes steps on the open link and on the limited one, in turns. If none of the wire's time were hidden
behind arithmetic, a step would take all of it longer on the limited link.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

import contenders
import report
import shardwise
from workloads import Shape, Workload

WORKLOAD = Workload("7.5 M parameters, 1,024 tokens a rank", Shape(256, 8, 2048, 704, 8), (4, 256))
INTERFACE, SUBNET = "eth0", "10.77.0"
STRATEGIES = {"shardwise": "full", "shardwise, keep": "keep", "shardwise, hybrid": "hybrid"}


def command(words):
    subprocess.run(words.split(), check=True)


@contextlib.contextmanager
def network(count):
    """Yields the names of `count` namespaces, each with one interface on a bridge that has a namespace of its own."""
    switch, *hosts = names = [f"shardwise-{os.getpid()}-{index}" for index in range(count + 1)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            command(f"ip netns add {name}")
            cleanup.callback(command, f"ip netns delete {name}")
        command(f"ip -n {switch} link add bridge0 up type bridge")
        for index, host in enumerate(hosts):
            command(f"ip -n {switch} link add port{index} type veth peer name {INTERFACE} netns {host}")
            command(f"ip -n {switch} link set port{index} master bridge0 up")
            command(f"ip -n {host} address add {SUBNET}.{index + 1}/24 dev {INTERFACE}")
            command(f"ip -n {host} link set {INTERFACE} up")
            command(f"ip -n {host} link set lo up")
        yield hosts


def torchrun(hosts, ranks_per_host, program, seconds=1800):
    """Run a launcher on each host until all have ended, or one has failed."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # these addresses have no names, and torch warns of each
    options = f"--nnodes {len(hosts)} --nproc-per-node {ranks_per_host} --master-addr {SUBNET}.1 --master-port 29500"
    with contextlib.ExitStack() as cleanup:
        launchers = []
        for index, host in enumerate(hosts):
            launch = f"-m torch.distributed.run {options} --node-rank {index}".split()
            launcher = subprocess.Popen(
                ["ip", "netns", "exec", host, sys.executable, *launch, *program], env=environment
            )
            launchers.append(cleanup.enter_context(launcher))
            cleanup.callback(launcher.terminate)  # which ends its ranks
        deadline = time.monotonic() + seconds
        while (statuses := {launcher.poll() for launcher in launchers}) != {0}:
            if statuses - {0, None} or time.monotonic() > deadline:
                sys.exit("A host failed, or did not finish in time.")
            time.sleep(0.2)


# ---- on each rank


@contextlib.contextmanager
def limited(mbit):
    """What this host sends."""
    acts = mbit and os.environ["LOCAL_RANK"] == "0"
    if acts:
        command(f"tc qdisc add dev {INTERFACE} root tbf rate {mbit}mbit burst 256kb limit 32mb")
    yield
    if acts:
        command(f"tc qdisc delete dev {INTERFACE} root")


def bytes_sent():
    with open("/proc/net/dev") as lines:
        return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith(f"{INTERFACE}:"))


def timed_step(job, batches, mbit):
    with limited(mbit):
        dist.barrier()
        start, sent = time.perf_counter(), bytes_sent()
        loss = job.step(batches).item()
        dist.barrier()
        return {"seconds": time.perf_counter() - start, "bytes": bytes_sent() - sent, "loss": loss}


def on_a_rank(args):
    dist.init_process_group("gloo")
    workload = WORKLOAD.tiny() if args.tiny else WORKLOAD
    batches = workload.batches(dist.get_rank())
    jobs, transports = {"fsdp2": contenders.prepare("fsdp2", workload.build(), workload)}, {"fsdp2": "c10d"}
    for name, strategy in STRATEGIES.items():
        if strategy != "hybrid" or args.ranks_per_host > 1:
            model = shardwise.shard(workload.build(), strategy=strategy, device="cpu")
            jobs[name] = contenders.Job(model, workload, [contenders.adamw(model.parameters())])
            transports[name] = shardwise.describe(model).splitlines()[0].rpartition(" by ")[2]
    for job in jobs.values():
        job.step(batches)
    steps = report.in_turns(
        list(jobs), args.rounds, lambda name: [timed_step(jobs[name], batches, mbit) for mbit in (None, args.mbit)]
    )
    if dist.get_rank() == 0:
        weight_bytes = sum(param.numel() * param.element_size() for param in model.parameters())
        args.results.write_text(json.dumps({"steps": steps, "transports": transports, "weight_bytes": weight_bytes}))
    dist.destroy_process_group()


# ---- outside


def summarise(measured, hosts, mbit):
    # A host lacks this share of the weights, and owes the others as much of its gradients.
    least = 2 * measured["weight_bytes"] * (hosts - 1) / hosts
    slow = {name: [one["seconds"] for _, one in steps] for name, steps in measured["steps"].items()}
    results = {}
    for name, steps in measured["steps"].items():
        sent = statistics.median(one["bytes"] for _, one in steps)
        wire = 8 * sent / (mbit * 1e6)
        results[name] = {
            "transport": measured["transports"][name],
            "losses": [one["loss"] for pair in steps for one in pair],
            "bytes": sent,
            "bytes_over_least": sent / least,
            "wire_seconds": wire,
            "open_seconds": statistics.median(one["seconds"] for one, _ in steps),
            "limited_seconds": statistics.median(slow[name]),
            "hidden": 1 - statistics.median(held["seconds"] - free["seconds"] for free, held in steps) / wire,
            "speed_over_fsdp2": report.ratio(slow["fsdp2"], slow[name]),
        }
    return results


def row(name, result):
    return {
        "contender": name,
        "transport": result["transport"],
        "loss": f"{result['losses'][-1]:.4f}",
        "MB a host": f"{result['bytes'] / 1e6:.1f}",
        "over the least": f"{result['bytes_over_least']:.2f}",
        "wire ms": f"{1000 * result['wire_seconds']:,.0f}",
        "open ms": f"{1000 * result['open_seconds']:,.0f}",
        "limited ms": f"{1000 * result['limited_seconds']:,.0f}",
        "hidden": f"{result['hidden']:.0%}",
        "speed over FSDP2": report.with_spread(result["speed_over_fsdp2"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", nargs="+", type=int, choices=range(2, 17), default=[2, 4], metavar="N")
    parser.add_argument("--ranks-per-host", type=report.positive, default=1)
    parser.add_argument("--mbit", type=report.positive, default=1000, help="what each host may send in a second")
    parser.add_argument("--rounds", type=report.positive, default=5)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try the benchmark itself")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)  # given to the ranks
    args = parser.parse_args()
    if args.results:
        on_a_rank(args)
        return
    if sys.platform != "linux" or os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        parser.error("making network namespaces needs Linux, root, and the ip and tc of iproute2.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the namespaces are removed

    results, faults = {}, []
    for count in args.hosts:
        with network(count) as hosts, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "results.json")
            torchrun(hosts, args.ranks_per_host, [__file__, *sys.argv[1:], "--results", str(path)])
            found = results[count] = summarise(json.loads(path.read_text()), count, args.mbit)
        title = f"{count} hosts of {args.ranks_per_host} ranks at {args.mbit} Mbit/s: {WORKLOAD.about}"
        report.print_table(title, [row(name, result) for name, result in found.items()])
        faults += report.differing_losses({name: one["losses"] for name, one in found.items()}, WORKLOAD.tolerance)
        if found["shardwise"]["transport"] != "c10d":
            faults.append(f"shardwise chose {found['shardwise']['transport']} between hosts")
        report.write_json(args.json, hosts=results)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
