"""Kill clients that use include_images, and count the other clients that then get no reply.

After each SIGKILL, a long-running client calls the service, and the next client starts at once.
The node runs on tiny random checkpoints. Exits with 1 if any client timed out.
"""

import argparse
import os
import random
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "test"))
from node_harness import FakeCamera, NodeClient, make_frame_builder, start_tiny_node, wait_until

NAMESPACE = "/killed_clients"
REPLY_TIMEOUT_S = 30.0  # longer than the 20 s for which Fast DDS lists a killed client


def run_client(kind: str) -> None:
    """Print a line after the first replies, then keep receiving images until killed."""
    client = NodeClient(NAMESPACE)
    if kind == "goal":
        _, feedback = client.send_goal(include_images=True)
        wait_until(lambda: len(feedback) > 2)
    else:
        client.ground(include_images=True)
        for _ in range(4):
            client.ground_async(include_images=True)
    print(flush=True)
    time.sleep(REPLY_TIMEOUT_S)


def start_and_kill_client(kind: str, kill_delay_s: float) -> bool:
    """Return whether the client had its first replies before `REPLY_TIMEOUT_S`."""
    command = [sys.executable, __file__, f"--client={kind}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        is_readable = select.select([process.stdout], [], [], REPLY_TIMEOUT_S)[0]
        has_replies = bool(is_readable and process.stdout.readline())
        time.sleep(kill_delay_s)
        process.kill()
    return has_replies


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=48)
    parser.add_argument("--size", type=int, nargs=2, default=(320, 240), metavar=("W", "H"))
    parser.add_argument("--rate", type=float, default=5.0, help="of the camera, in Hz")
    parser.add_argument("--stock-dds", action="store_true", help="without the node's profile")
    parser.add_argument("--client", choices=("goal", "service"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.client:
        run_client(args.client)
        return 0
    if args.stock_dds:
        os.environ["FASTDDS_BUILTIN_TRANSPORTS"] = "DEFAULT"
    generator, timeout_count = random.Random(0), 0
    with (
        tempfile.TemporaryDirectory() as directory,
        start_tiny_node(NAMESPACE, Path(directory)) as (_, client),
        FakeCamera(NAMESPACE, make_frame_builder(*args.size), rate_hz=args.rate),
    ):
        client.wait_for_status()
        client.send_goal(on_feedback=lambda _: None)
        for index in range(args.kills):
            kind = "goal" if index % 4 < 2 else "service"
            has_replies = start_and_kill_client(kind, generator.uniform(0, 0.5))
            timeout_count += not has_replies
            start_s = time.monotonic()
            wait_until(client.ground_async().done, REPLY_TIMEOUT_S)
            latency_s = time.monotonic() - start_s
            print(f"kill {index + 1}: {kind}, {has_replies=}, {latency_s=:.1f}", flush=True)
    print(f"{timeout_count} of {args.kills} new clients timed out")
    return int(timeout_count > 0)


if __name__ == "__main__":
    sys.exit(main())
