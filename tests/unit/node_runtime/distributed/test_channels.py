import socket

from node_runtime.distributed.channels import pack_plan, receive_plans
from node_runtime.scheduler.output import BlockWrite, SchedulerOutput


def test_a_worker_gets_each_field_of_a_plan_in_its_place():
    plan = SchedulerOutput(block_writes=[BlockWrite(1, 2, [3], 4)], copies=[(5, 6)])
    lists = "zeroed_blocks", "slots", "starts", "counts", "sample_rows", "sample_slots", "scored_rows"
    for number, name in enumerate(lists):
        setattr(plan, name, [number])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(pack_plan(plan))
        assert next(receive_plans(theirs)) == plan
