"""Verify conversions on two real workers, and print the outcomes as JSON.

A TensorFlow server listens on every interface, so this runs only in a network namespace of its own.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

import graphpass

MASTER = "grpc://127.0.0.1:2222"
WORKER = """
import sys
import tensorflow as tf

config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
server = tf.distribute.Server(cluster, "worker", int(sys.argv[1]), config=config)
print(flush=True)
sys.stdin.read()
"""
SET_INTERFACE_FLAGS, UP = 0x8914, 0x1


def devices(*cpus):
    return [f"/job:worker/task:{task}/device:CPU:{cpu}" for task in (0, 1) for cpu in cpus]


def outcome(before, after, **options):
    found = graphpass.verify(before, after, master=MASTER, **options)
    return [found.verdict, found.reason, [check.status for check in found.cluster_checks]]


def main(model, mixing, scratch):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this namespace has more than a loopback interface")
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, task], **pipes) for task in "01"]
    try:
        for worker in workers:
            worker.stdout.readline()

        def converted(source, name, **options):
            output = Path(scratch, name)
            return graphpass.convert(source, target="cpu", output=output, verify=False, **options)

        plain = converted(model, "plain", devices=devices(0)).output
        two_levels = converted(mixing, "levels.pb", devices=devices(0, 1), collectives=True).output
        found = {
            "plain": outcome(model, plain),
            "two_levels": outcome(mixing, two_levels),
            "absent": outcome(mixing, converted(mixing, "absent.pb", devices=devices(0, 5)).output),
        }
        workers[1].kill()
        workers[1].wait()
        found["killed"] = outcome(model, plain, timeout=6)
    finally:
        for worker in workers:
            worker.kill()
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
