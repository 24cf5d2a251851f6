import socket
import subprocess
import sys

from tests.helm.programs import ROOT, free_ports


def test_no_port_is_handed_out_twice_even_to_another_process():
    ours = free_ports(3) + free_ports(3)
    code = "from tests.helm.programs import free_ports; print(*free_ports(6))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    assert len({*ours, *map(int, printed.split())}) == 12


def test_the_kernel_picks_its_own_ports_from_elsewhere():
    [port] = free_ports(1)
    for _ in range(200):
        with socket.create_server(("127.0.0.1", 0)) as automatic:
            assert automatic.getsockname()[1] > port
    with socket.create_server(("127.0.0.1", port)) as server:
        assert server.getsockname()[1] == port
