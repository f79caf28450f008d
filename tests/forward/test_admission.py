"""The line in which routed connections wait for one of the `max_connections` slots."""

from tunnelkit.forward.admission import Admission


def called(turns):
    return [turn.is_set() for turn in turns]


def test_clients_that_come_together_are_served_in_order():
    admission = Admission(1)
    turns = [admission.take_in_line() for _ in range(3)]
    assert called(turns) == [True, False, False]
    admission.release()
    assert called(turns) == [True, True, False]


def test_a_client_that_gives_up_waiting_frees_no_slot_for_another():
    admission = Admission(1)
    turns = [admission.take_in_line() for _ in range(3)]
    admission.leave_line(turns[1])
    admission.release()
    assert called(turns) == [True, False, False]
    admission.release()
    assert called(turns) == [True, False, True]
