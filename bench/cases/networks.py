"""A network that changes under a device."""

import time

from bench.fleet import running
from bench.net import Net, uniform
from bench.results import Figure, case


@case
def address_change():
    for what, change in (("a new lease", Net.renumber), ("a move to cable", Net.move_to_cable)):
        with Net(uniform(4)) as net, running(net) as fleet:
            fleet.publish(fleet.random_file(2e6))
            file, began = fleet.random_file(10e3), time.perf_counter()
            change(net, 1, "198.18.9.9")
            fleet.publish_from_python(file)
            yield Figure(f"from {what} until the device has the next round", time.perf_counter() - began, "s", 15)
