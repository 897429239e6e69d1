"""A shaped network on one machine: a namespace for each host, and one for the switches. It has no route out.

Host 0 is the coordinator. Needs root, iproute2 and nftables; delays need vde-switch and vde-wirefilter.
"""

import os
import random
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

GOODPUT = 1448 / 1514  # TCP payload in an Ethernet frame.


@dataclass(frozen=True)
class Link:
    up: float  # Mbit/s.
    down: float = 50
    nat: bool = False  # It drops connections that come from outside its site.
    site: int = 0  # 0 is the open network.
    delay_ms: int = 0  # In each direction.
    router: str = ""  # Its own NAT router: a "home" one keeps ports, and a "strict" one takes random ones.
    loss: float = 0  # The share of the packets for it that never arrive.


WAN = Link(10, 20)


def uniform(count, up=10, **options):
    return [Link(up, **options)] * (count + 1)


def mixed(count, ups=(2, 20, 4, 8), root=40):
    return [Link(root), *(Link(ups[index % len(ups)]) for index in range(count))]


def scattered(count, seed):
    """Uplinks spread log-normally around 6 Mbit/s, and a fifth of the devices behind NAT."""
    rng = random.Random(seed)
    return [Link(15), *(Link(round(rng.lognormvariate(1.8, 0.8), 1), nat=rng.random() < 0.2) for _ in range(count))]


def wild(count, seed):
    """Scattered, with round trips of 12 to 60 ms. About half of the devices lose 0.3% of their packets."""
    rng, links = random.Random(seed), []
    for link in scattered(count, seed):
        delay_ms = rng.randint(3, 15)
        links.append(replace(link, delay_ms=delay_ms, loss=rng.choice((0, 0.003)) if links else 0))
    return links


def behind_nat(links, every):
    return [replace(link, nat=host > 0 and host % every == 0) for host, link in enumerate(links)]


def sites(count, each):
    return [Link(20), *(Link(50, nat=True, site=1 + index // each) for index in range(count * each))]


def bound(links, size):
    """The least seconds in which any scheme can move `size` bytes to every device."""
    root, *devices = links
    if site_count := len({link.site for link in devices} - {0}):
        mbit = min(root.up / site_count, WAN.down)
    else:
        mbit = min(root.up, min(link.down for link in devices), sum(link.up for link in links) / len(devices))
    return size * 8 / (mbit * 1e6 * GOODPUT)


def bound_up(links, size):
    """The least seconds in which any scheme can sum `size` bytes from every device at the coordinator."""
    root, *devices = links
    mbit = min(root.down, min(link.up for link in devices), sum(link.down for link in links) / len(devices))
    return size * 8 / (min(mbit, WAN.up if any(link.site for link in devices) else mbit) * 1e6 * GOODPUT)


def batch(tool, namespace, lines):
    where = ["-n", namespace] if namespace else []
    subprocess.run([tool, *where, "-batch", "-"], input="\n".join(lines), text=True, check=True)


def shaper(device, mbit):
    return f"qdisc replace dev {device} root tbf rate {mbit}mbit burst {max(8000, int(mbit * 500))} latency 80ms"


class Net(ExitStack):
    """With `routers`, each site is a real home network: 192.168.1.x behind a router that translates addresses."""

    def __init__(self, links, routers=False):
        super().__init__()
        self.links, self.routers = links, routers
        self.hosts = range(len(links))
        self._tag = f"tc{os.urandom(3).hex()}"
        self._hosts_file = None
        self._hub = self.namespace("hub")
        self._sites = sorted({link.site for link in links} - {0})

    def namespace(self, host):
        return f"{self._tag}-{host}"

    def ip(self, host):
        if self.routers and (site := self.links[host].site):
            return f"192.168.1.{2 + [link.site for link in self.links[:host]].count(site)}"
        return f"198.18.{host // 200}.{host % 200 + 1}"

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            routers = [f"router{site}" for site in self._sites] if self.routers else []
            for name in map(
                self.namespace,
                ["hub", *routers, *self.hosts, *(f"nat{host}" for host in self.hosts if self.links[host].router)],
            ):
                subprocess.run(["ip", "netns", "add", name], check=True)
                self.callback(subprocess.run, ["ip", "netns", "del", name])
            for site in [0, *self._sites]:
                batch("ip", self._hub, [f"link add br{site} type bridge", f"link set br{site} up"])
            for site in self._sites:
                self._add_site(site)
            for host in self.hosts:
                self._add_host(host)
            undo.pop_all()
        return self

    def _add_site(self, site):
        """`in` sends into the site and `out` sends out of it."""
        if self.routers:
            router = self.namespace(f"router{site}")
            pairs = [f"link add in{site} type veth peer name wan netns {router}"]
            pairs += [f"link add out{site} type veth peer name lan netns {router}"]
        else:
            pairs = [f"link add in{site} type veth peer name out{site}"]
        batch("ip", self._hub, [*pairs, f"link set in{site} master br0 up", f"link set out{site} master br{site} up"])
        batch("tc", self._hub, [shaper(f"in{site}", WAN.down)])
        if not self.routers:
            batch("tc", self._hub, [shaper(f"out{site}", WAN.up)])
            return
        addresses = [f"addr add 198.18.200.{site}/16 dev wan", "addr add 192.168.1.1/24 dev lan"]
        batch("ip", router, [*addresses, "link set wan up", "link set lan up"])
        self.run(f"router{site}", "sysctl", "-qw", "net.ipv4.ip_forward=1")
        rules = 'table ip nat { chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }; }'
        self.run(f"router{site}", "nft", "-f", "-", input=rules)

    def _add_host(self, host):
        link, port, inside = (
            self.links[host],
            f"p{host}",
            self.namespace(f"nat{host}" if self.links[host].router else host),
        )
        lines = [f"link add {port} type veth peer name eth0 netns {inside}", f"link set {port} master br{link.site} up"]
        batch("ip", self._hub, [*lines, f"link add up{host} type ifb", f"link set up{host} up"])
        # Both directions queue in the hub: a drop in the sender's own queue would reset its connections.
        redirect = f"filter add dev {port} parent ffff: u32 match u32 0 0 action mirred egress redirect dev up{host}"
        shaping = [shaper(port, link.down), shaper(f"up{host}", link.up), f"qdisc add dev {port} ingress", redirect]
        batch("tc", self._hub, shaping)
        lines = ["link set lo up", "link set eth0 gso_max_size 7500 up"]
        if self.routers and link.site:
            lines += [f"addr add {self.ip(host)}/24 dev eth0", "route add default via 192.168.1.1"]
        else:
            lines += [f"addr add {self.ip(host)}/16 dev eth0", "route replace 198.18.0.0/16 dev eth0 congctl cubic"]
        batch("ip", inside, lines)
        if link.nat and not self.routers:
            near = [other for other in self.hosts if other == host or 0 != self.links[other].site == link.site]
            allow = f"ip saddr {{ {', '.join(map(self.ip, near))} }} accept"
            drop = 'iifname "eth0" tcp flags & (syn|ack) == syn drop'
            rules = f"table inet f {{ chain i {{ type filter hook input priority 0; {allow}; {drop}; }}; }}"
            self.run(host, "nft", "-f", "-", input=rules)
        if link.router:
            self._add_home(host)
        if link.loss:
            drop = f'iifname "eth0" numgen random mod 100000 < {round(link.loss * 100000)} drop'
            rules = f"table inet loss {{ chain i {{ type filter hook input priority -1; {drop}; }}; }}"
            self.run(host, "nft", "-f", "-", input=rules)
        if link.delay_ms:
            self._delay(host)

    def _add_home(self, host):
        """What has the host's place on the switch is its router, and the host is 192.168.1.2 behind that."""
        lines = [
            f"link add lan type veth peer name eth0 netns {self.namespace(host)}",
            "addr add 192.168.1.1/24 dev lan",
        ]
        batch("ip", self.namespace(f"nat{host}"), [*lines, "link set lan up"])
        lines = ["link set lo up", "link set eth0 gso_max_size 7500 up", "addr add 192.168.1.2/24 dev eth0"]
        batch("ip", self.namespace(host), [*lines, "route add default via 192.168.1.1 congctl cubic"])
        self.run(f"nat{host}", "sysctl", "-qw", "net.ipv4.ip_forward=1")
        ports = "fully-random" if self.links[host].router == "strict" else ""
        chains = {"nat hook postrouting priority 100": f'oifname "eth0" masquerade {ports}'}
        chains |= {
            f"filter hook {hook} priority 0": 'iifname "eth0" ct state new drop' for hook in ("input", "forward")
        }
        rules = "".join(
            f"chain c{number} {{ type {kind}; {rule}; }}; " for number, (kind, rule) in enumerate(chains.items())
        )
        self.run(f"nat{host}", "nft", "-f", "-", input=f"table ip home {{ {rules}}}")

    def _delay(self, host):
        """Not every kernel has netem, so the host's cable runs through wirefilter."""
        near, far, own = f"near{host}", f"far{host}", f"own{host}"
        lines = [f"tuntap add {near} mode tap", f"tuntap add {far} mode tap", f"link add {own} up type bridge"]
        lines += [f"link set {device} master {own} up" for device in (near, f"p{host}")]
        batch("ip", self._hub, [*lines, f"link set {far} master br{self.links[host].site} up"])
        switch = f"{self.enter_context(tempfile.TemporaryDirectory())}/switch"
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.spawn("hub", "vde_switch", "--hub", "--tap", near, "--sock", switch, **quiet)
        while not os.path.exists(f"{switch}/ctl"):
            time.sleep(0.01)
        self.spawn("hub", "wirefilter", "-v", f"{switch}:tap://{far}", "-d", self.links[host].delay_ms, **quiet)

    def prefix(self, host):
        words = ["nsenter", f"--net=/run/netns/{self.namespace(host)}"]
        if self._hosts_file:
            words += ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self._hosts_file]
        return words

    def spawn(self, host, *words, **options):
        process = subprocess.Popen([*self.prefix(host), *map(str, words)], text=True, start_new_session=True, **options)
        self.callback(stop, process)
        return process

    def run(self, host, *words, **options):
        options = {"check": True, "capture_output": True, "text": True, **options}
        return subprocess.run([*self.prefix(host), *map(str, words)], **options)

    def set_uplink(self, host, mbit):
        self.set_uplinks({host: mbit})

    def set_uplinks(self, mbit_by_host):
        batch("tc", self._hub, [shaper(f"up{host}", mbit) for host, mbit in mbit_by_host.items()])

    def unplug(self, host):
        """As on power loss: its peers get no reset."""
        batch("ip", self._hub, [f"link set p{host} nomaster"])

    def name_with_dead_ipv6(self, name):
        """Programs that start from now on find host 0 by this name, after an IPv6 address that never answers."""
        dead = "2001:db8::dead"
        for host in self.hosts:
            lines = [f"addr add 2001:db8::{host + 1}/64 dev eth0 nodad"]
            batch("ip", self.namespace(host), [*lines, f"neigh add {dead} lladdr 02:00:00:00:00:01 dev eth0"])
        self._give_name(name, dead)

    def name_with_ipv6(self, name):
        """Host 0, and each host behind a router, gets a public IPv6 address too. The routers drop new connections."""
        homes = [host for host in self.hosts if self.links[host].router]
        for host in (0, *homes):
            routes = [f"route add 2001:db8:{other}::/64 via 2001:db8::{other + 1}" for other in homes if other != host]
            outside = self.namespace(f"nat{host}" if host else 0)
            batch("ip", outside, [f"addr add 2001:db8::{host + 1}/64 dev eth0 nodad", *routes])
        for host in homes:
            batch("ip", self.namespace(f"nat{host}"), [f"addr add 2001:db8:{host}::1/64 dev lan nodad"])
            lines = [f"addr add 2001:db8:{host}::2/64 dev eth0 nodad", f"route add ::/0 via 2001:db8:{host}::1"]
            batch("ip", self.namespace(host), lines)
            self.run(f"nat{host}", "sysctl", "-qw", "net.ipv6.conf.all.forwarding=1")
            chain = 'type filter hook forward priority 0; iifname "eth0" ct state new drop;'
            self.run(f"nat{host}", "nft", "-f", "-", input=f"table ip6 home {{ chain c {{ {chain} }}; }}")
        self._give_name(name, "2001:db8::1")

    def _give_name(self, name, ipv6):
        self._hosts_file = Path(self.enter_context(tempfile.TemporaryDirectory()), "hosts")
        self._hosts_file.write_text(f"127.0.0.1 localhost\n{ipv6} {name}\n{self.ip(0)} {name}\n")

    def drop(self, match):
        """Packets that fit this nftables match vanish on arrival, with no ICMP."""
        chain = f'type filter hook input priority 0; iifname != "lo" {match} drop;'
        for host in self.hosts:
            batch("ip", self.namespace(host), ["link set eth0 gso_max_segs 1"])  # Packets must have their true size.
            self.run(host, "nft", "-f", "-", input=f"table inet lossy {{ chain i {{ {chain} }}; }}")

    def renumber(self, host, address):
        """As with a new DHCP lease."""
        batch("ip", self.namespace(host), ["addr flush dev eth0", f"addr add {address}/16 dev eth0"])

    def move_to_cable(self, host, address):
        """The route moves to a second interface. The first keeps its address, and carries nothing any more."""
        inside, port = self.namespace(host), f"cable{host}"
        lines = [f"link add {port} type veth peer name eth1 netns {inside}", f"link set {port} master br0 up"]
        batch("ip", self._hub, lines)
        lines = ["link set eth1 up", f"addr add {address}/16 dev eth1", "route add 198.18.0.0/17 dev eth1"]
        batch("ip", inside, lines)
        self.unplug(host)
        self.drop(f"ip saddr {self.ip(host)}")
        self.drop(f"ip daddr {self.ip(host)}")

    def _counters(self, host, device):
        rows = (line.replace(":", " ").split() for line in self.run(host, "cat", "/proc/net/dev").stdout.splitlines())
        row = next(row for row in rows if row[0] == device)
        return int(row[1]), int(row[9])

    def received(self, host):
        return self._counters(host, "eth0")[0]

    def sent(self, host):
        return self._counters(host, "eth0")[1]

    def out_of_site(self, site):
        return self._counters("hub", f"out{site}")[1]

    def into_site(self, site):
        return self._counters("hub", f"in{site}")[1]


def stop(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
