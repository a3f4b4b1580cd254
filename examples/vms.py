"""A hypervisor manager that leaves placement to Packhorse. It prints what it would have its hosts do.

It needs an operator's token: python examples/vms.py
"""

from packhorse.client import Client


def obey(cell: Client) -> None:
    """Do all that is due, and report it. A real manager runs this in a loop."""
    while due := cell.vms(due=True):
        for vm in due:
            print(f"{vm.action} {vm.name}/{vm.index} on {vm.host}" + (f" to {vm.to}" if vm.to else ""))
            if vm.action == "start" and vm.host:
                cell.report_vm(vm, "started", vm.host)
            elif vm.action == "migrate" and vm.to:
                cell.report_vm(vm, "migrated", vm.to)
            elif vm.action == "stop" and vm.host:
                cell.report_vm(vm, "vacated", vm.host)


with Client.from_environment() as cell:
    cell.register_hosts({"name": "kvm", "count": 3, "cpu": 32, "memory": "128Gi"})
    first, second = cell.place_vms({"name": "db", "replicas": 2, "resources": {"cpu": 8, "memory": "32Gi"}})
    obey(cell)

    cell.migrate_vm(first)
    obey(cell)

    for vm in (first, second):
        cell.release_vm(vm)
    print("released both")
