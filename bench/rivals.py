"""What a user would pick instead. Each gets its best case: already running, no TLS, no fsync, hashed beforehand."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bench.net import stop
from treecast_core.relay.content.sources import hash_model

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
TCP_ONLY = {"enable_outgoing_utp": False, "enable_incoming_utp": False}
EAGER = {"unchoke_slots_limit": -1, "tick_interval": 50, "connection_speed": 500, "request_queue_time": 1}
SWARMS = {  # Settings, piece size, and how many peers each dials (0: all).
    "stock": ({}, 0, 0),
    "tcp": (TCP_ONLY, 64 << 10, 0),
    "tuned": (TCP_ONLY | EAGER, 32 << 10, 4),
}
GIVE_UP_SECONDS = 400


def _race(workers, during=None, lost=(), conditions=nullcontext):
    """Each worker prints a line when it is ready, waits for one, and prints the time when it is done."""
    for worker in workers.values():
        worker.stdout.readline()
    with conditions():
        began = time.time()
        for worker in workers.values():
            print(file=worker.stdin, flush=True)
        if during:
            during()
        return max(float(worker.stdout.readline()) for host, worker in workers.items() if host not in lost) - began


def _check(file, copies):
    expected = hash_model(file, None)
    assert all(hash_model(copy, None) == expected for copy in copies)


@contextmanager
def _nginx(net, folder, root):
    config = Path(folder, "nginx.conf")
    server = f"server {{ listen {net.ip(0)}:8080; root {root}; dav_methods PUT; client_max_body_size 0; }}"
    config.write_text(
        f"user root; daemon off; pid {folder}/pid; error_log stderr; events {{}} http {{ access_log off; sendfile on; "
        f"send_timeout 600; client_body_timeout 600; client_body_temp_path {folder}/bodies; {server} }}"
    )
    nginx = net.spawn(0, "nginx", "-c", config)
    time.sleep(0.5)
    try:
        yield f"http://{net.ip(0)}:8080"
    finally:
        stop(nginx)


def _curl(net, host, option, path, url):
    script = f'echo; read go; curl -fsS --retry 5 --retry-all-errors --noproxy "*" {option} "$0" "$1" && date +%s.%N'
    return net.spawn(host, "sh", "-c", script, path, url, **PIPES)


def star(net, file):
    with tempfile.TemporaryDirectory() as folder, _nginx(net, folder, file.parent) as url:
        seconds = _race(
            {host: _curl(net, host, "-o", f"{folder}/{host}", f"{url}/{file.name}") for host in net.hosts[1:]}
        )
        _check(file, [Path(folder, str(host)) for host in net.hosts[1:]])
        return seconds


def star_up(net, files, conditions=nullcontext):
    """Each device uploads its file. Nothing is summed."""
    with tempfile.TemporaryDirectory() as folder, _nginx(net, folder, folder) as url:
        uploads = {host: _curl(net, host, "-T", file, f"{url}/{host}") for host, file in files.items()}
        seconds = _race(uploads, conditions=conditions)
        for host, file in files.items():
            _check(file, [Path(folder, str(host))])
        return seconds


def gloo(net, count, trials):
    """Seconds for each of `trials`, an operation of torch.distributed and a type, on `count` numbers."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    words = sys.executable, "-m", "bench.gloo", net.ip(0), len(net.hosts), count, json.dumps(trials)
    ranks = {host: net.spawn(host, *words, host, env=environment, **PIPES) for host in net.hosts}
    try:
        return [_race(ranks) for _ in trials]
    finally:
        for rank in ranks.values():
            stop(rank)


def swarm(net, file, setting, during=None, lost=(), conditions=nullcontext):
    import libtorrent

    options, piece, degree = SWARMS[setting]
    with tempfile.TemporaryDirectory() as folder:
        listing = libtorrent.list_files(str(file))
        torrent = libtorrent.create_torrent(listing, piece, flags=libtorrent.create_torrent.v1_only)
        libtorrent.set_piece_hashes(torrent, str(file.parent))
        Path(folder, "torrent").write_bytes(libtorrent.bencode(torrent.generate()))
        workers = {}
        for host in net.hosts:
            others = [other for other in net.hosts if other != host]
            chosen = random.Random(host).sample(others, min(degree, len(others))) if degree else others
            # Of two peers that can dial each other, only one needs to.
            chosen = [other for other in chosen if degree or other > host or net.links[host].nat]
            job = {
                "settings": options | {"listen_interfaces": f"{net.ip(host)}:6881"},
                "torrent": f"{folder}/torrent",
                "folder": f"{folder}/{host}" if host else str(file.parent),
                "peers": [net.ip(other) for other in {*chosen, *[0] * net.links[host].nat}],
            }
            workers[host] = net.spawn(host, sys.executable, "-Wignore", "-m", __name__, json.dumps(job), **PIPES)
        try:
            seconds = _race(workers, during, lost, conditions)
            time.sleep(0.5)
            _check(file, [Path(folder, str(host), file.name) for host in net.hosts[1:] if host not in lost])
        finally:
            for worker in workers.values():
                stop(worker)
        return seconds


class BestSwarm:
    """Gives the best time of its settings. One that takes over `margin` times that is not tried on later networks."""

    def __init__(self, margin=1.1):
        self._settings, self._margin = list(SWARMS), margin

    def time(self, net, file, conditions=nullcontext):
        times = {setting: swarm(net, file, setting, conditions=conditions) for setting in self._settings}
        print("    libtorrent:", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items()), flush=True)
        best = min(times.values())
        self._settings = [setting for setting, seconds in times.items() if seconds <= self._margin * best]
        return best


def best_swarm(net, file):
    return BestSwarm().time(net, file)


def _member(job):
    import libtorrent

    offline = dict.fromkeys(["enable_dht", "enable_lsd", "enable_upnp", "enable_natpmp"], False)
    quiet = {"dht_bootstrap_nodes": "", "alert_mask": libtorrent.alert.category_t.status_notification}
    session = libtorrent.session(offline | quiet | job["settings"])
    handle = session.add_torrent({"ti": libtorrent.torrent_info(job["torrent"]), "save_path": job["folder"]})
    ready = (libtorrent.torrent_status.downloading, libtorrent.torrent_status.seeding)
    while handle.status().state not in ready or handle.status().paused:
        time.sleep(0.1)
    print(flush=True)
    sys.stdin.readline()
    for peer in job["peers"]:
        handle.connect_peer((peer, 6881))
    deadline = time.time() + GIVE_UP_SECONDS
    while not handle.status().is_seeding and time.time() < deadline:
        session.wait_for_alert(500)
        session.pop_alerts()
    print(time.time(), flush=True)
    handle.flush_cache()
    sys.stdin.readline()


if __name__ == "__main__":
    _member(json.loads(sys.argv[1]))
