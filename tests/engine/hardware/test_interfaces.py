"""Routes and interfaces are made up here, apart from loopback's."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
from jobs import run
from torch.distributed import HashStore

from lockstep.engine.hardware import ranks
from lockstep.engine.hardware.ranks import Route, default_gloo_interface, route_to

MAIN, OTHER = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def join(monkeypatch):
    """Plays the processes of one job in turn. Each returns the interface that it ends with."""
    store = HashStore()
    store.set_timeout(timedelta(seconds=1))
    monkeypatch.setenv("MASTER_ADDR", "main")

    def process(rank, routes, devices, chosen=""):
        held = {"lo": ["127.0.0.1", "::1"], "docker0": ["198.51.100.1"]} | devices
        entries = {name: [SimpleNamespace(address=address) for address in held[name]] for name in held}
        monkeypatch.setattr(ranks.psutil, "net_if_addrs", lambda: entries)
        monkeypatch.setattr(ranks, "route_to", routes.get)
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
        default_gloo_interface(store, rank, 2)
        return os.environ["GLOO_SOCKET_IFNAME"]

    return process


@pytest.mark.parametrize("to_itself", [Route("127.0.0.1", "127.0.1.1"), Route("198.51.100.1", "198.51.100.1")])
def test_each_node_takes_its_route_to_the_other(join, to_itself):
    assert join(1, {"main": Route(OTHER, MAIN)}, {"ib0": [OTHER]}) == "ib0"
    assert join(0, {"main": to_itself, OTHER: Route(MAIN, OTHER)}, {"eth1": [MAIN]}) == "eth1"


def test_a_choice_on_one_node_stays_and_does_not_stall_the_other(join):
    assert join(1, {"main": Route(OTHER, MAIN)}, {"ib0": [OTHER]}, chosen="bond0") == "bond0"
    assert join(0, {"main": Route(MAIN, MAIN), OTHER: Route(MAIN, OTHER)}, {"eth1": [MAIN]}) == "eth1"


def test_an_address_on_the_loopback_device_is_not_chosen(join):
    assert join(1, {"main": Route(OTHER, MAIN)}, {"lo": ["127.0.0.1", OTHER]}) == ""


def test_the_route_to_loopback_stays_on_this_node():
    assert route_to("127.0.0.1") == Route("127.0.0.1", "127.0.0.1")
    assert not route_to("localhost").leaves_this_node


def test_one_node_looks_for_no_interface(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_PORT", "0")
    timeout = timedelta(seconds=1)
    monkeypatch.setattr(ranks, "_job_store", lambda _: (None, 0, 2))
    monkeypatch.setattr(ranks, "claim_store_prefix", lambda *_, **__: "a store")
    monkeypatch.setattr(ranks, "default_gloo_interface", lambda *_: pytest.fail("it looked for one"))
    assert ranks.group_arguments(timeout) == {"timeout": timeout, "store": "a store", "rank": 0, "world_size": 2}


JOIN = """
import os
from torch import distributed
from lockstep.engine.hardware import ranks
from lockstep.engine.hardware.runtime import join_processes
loopback = os.environ.pop("GLOO_SOCKET_IFNAME")
{network}
def announced(*arguments, original=distributed.init_process_group, **options):
    os.write(1, f"<{{os.environ.get('GLOO_SOCKET_IFNAME')}}>".encode())
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    original(*arguments, **options)
distributed.init_process_group = announced
with join_processes() as runtime:
    assert runtime.ranks.gather(runtime.ranks.rank) == [0, 1]
"""
TWO_MACHINES = f"""
routes = {{"127.0.0.1": ranks.Route("{OTHER}", "{MAIN}")}}
if os.environ["RANK"] == "0":
    routes = {{"{OTHER}": ranks.Route("{MAIN}", "{OTHER}")}}
    routes["127.0.0.1"] = ranks.Route("127.0.0.1", "127.0.1.1")
ranks.route_to = routes.get
ranks._interface_with = {{"{MAIN}": "eth1", "{OTHER}": "ib0"}}.get
"""


def two_nodes(network):
    prelude = JOIN.format(network=network)
    return run("--version", nodes=[[], []], prelude=prelude, env={"ACCELERATE_USE_CPU": "true"}).ok().out


def test_the_interface_is_set_before_the_first_group_is_made():
    printed = two_nodes(TWO_MACHINES)
    assert "<eth1>" in printed and "<ib0>" in printed


def test_nodes_that_all_meet_on_loopback_are_left_alone():
    assert two_nodes("").count("<None>") == 2
