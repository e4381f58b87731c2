"""ServiceCIDRs and IPAddresses."""

import ipaddress

import pytest

from harness import condition, eventually
from scenarios.api.support import refused


@pytest.fixture
def cidrs(api):
    return api.resource("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs", namespaced=False)


@pytest.fixture
def addresses(api):
    return api.resource("networking.k8s.io/v1", "IPAddress", "ipaddresses", namespaced=False)


def service(**spec):
    return {"metadata": {"name": "one"}, "spec": {"ports": [{"port": 80}], **spec}}


def test_a_service_shows_as_an_ip_address_of_the_default_range(api, cidrs, addresses, kubectl):
    address = api.services.create(service())["spec"]["clusterIP"]
    default = eventually(lambda: cidrs.find("kubernetes"))
    assert ipaddress.ip_address(address) in ipaddress.ip_network(default["spec"]["cidrs"][0])
    parent = eventually(lambda: addresses.find(address))["spec"]["parentRef"]
    assert (parent["resource"], parent["namespace"], parent["name"]) == ("services", api.namespace, "one")
    row = kubectl("get", "ipaddress", address, "--no-headers").stdout.split()
    assert row == [address, f"services/{api.namespace}/one"]
    api.services.delete("one")
    eventually(lambda: not addresses.find(address))


def test_a_service_cidr_opens_a_range_in_which_an_ip_address_reserves(api, cidrs, addresses):
    name, address = api.namespace, "192.0.2.77"
    with refused("Invalid", "spec.clusterIPs"):
        api.services.create(service(clusterIP=address))
    cidrs.create({"metadata": {"name": name}, "spec": {"cidrs": ["192.0.2.0/24"]}})
    eventually(lambda: condition(cidrs.get(name), "Ready")["status"] == "True")
    with refused("Invalid", "spec.cidrs"):
        cidrs.patch(name, {"spec": {"cidrs": ["198.51.100.0/24"]}})

    parent = {"group": "example.com", "resource": "gateways", "name": "a"}
    addresses.create({"metadata": {"name": address}, "spec": {"parentRef": parent}})
    with refused("Invalid", "spec.clusterIPs"):
        api.services.create(service(clusterIP=address))
    addresses.delete(address)
    eventually(lambda: api.raw("POST", api.services.path, json=service(clusterIP=address)).ok)

    cidrs.delete(name)
    eventually(lambda: condition(cidrs.get(name), "Ready")["reason"] == "Terminating")
    api.services.delete("one")
    eventually(lambda: not cidrs.find(name))
