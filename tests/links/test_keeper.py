"""When tunnels dial, against scripted gateways and on a clock that jumps, so that nothing waits or is timed."""

import math

import pytest

from tests.lab.scripted import DOWN, Gateway, about, keep, scripted  # noqa: F401
from tunnelkit import AuthError, GatewayError, HostKeyError
from tunnelkit.ssh.login.login import LoginRefused


@pytest.mark.parametrize("retries", [0, 1, 4])
def test_the_first_connection_is_tried_exactly_so_often_and_at_least_a_second_apart(retries):
    gateway = Gateway(DOWN)
    with pytest.raises(GatewayError, match="down"):
        keep(gateway, 1000, retries)
    assert gateway.gaps == about(*[1, 2, 4, 12][:retries])


@pytest.mark.parametrize("error", [AuthError("No."), HostKeyError("No.")])
def test_retries_are_not_spent_on_a_first_login_or_host_key_that_is_refused(error):
    gateway = Gateway(error)
    with pytest.raises(type(error)):
        keep(gateway, 1000, retries=5)
    assert len(gateway.dials) == 1


@pytest.mark.parametrize("client_at", [None, 10], ids=["alone", "with a client waiting"])
def test_a_lost_link_is_dialled_at_once_and_then_more_and_more_slowly(client_at):
    assert keep(Gateway(10, DOWN), 60, client_at=client_at).gaps == about(10, 1, 2, 4, 12, 12, 12)


def test_a_few_links_that_die_young_are_replaced_at_once_and_more_are_damped():
    assert keep(Gateway(0.5), 19).gaps == about(*[0.5] * 5, 1.5, 2.5, 4.5, 4.5)


def test_a_login_starts_the_waits_afresh():
    assert keep(Gateway(10, *[DOWN] * 4, 1.5, DOWN), 33).gaps == about(10, 1, 2, 4, 12, 1.5, 1)


def test_a_rejected_key_waits_for_a_change_or_ten_minutes_even_with_a_client_held():
    assert keep(Gateway(10, AuthError("No.")), 1300, client_at=20).gaps == pytest.approx([10, 600, 600])
    assert keep(Gateway(10, AuthError("No."), 1000, keys_change_at=50), 100).dials == about(0, 10, 50)


@pytest.mark.parametrize("error", [LoginRefused("No."), HostKeyError("No.")])
def test_a_refused_password_or_host_key_is_never_tried_again(error):
    gateway = Gateway(10, error)
    with pytest.raises(type(error)):
        keep(gateway, 1000)
    assert len(gateway.dials) == 2


def test_the_waits_are_jittered():
    assert len({round(gap, 3) for gap in keep(Gateway(10, DOWN), 80).gaps[4:]}) > 1


def test_retries_may_be_for_ever():
    assert len(keep(Gateway(DOWN), 1000, math.inf).dials) > 50


@pytest.mark.parametrize(("distance", "start"), [(0, 0), (10, 1)], ids=["refused", "silent"])
def test_a_dead_first_gateway_costs_at_most_the_stagger(distance, start):
    first, second, third = keep([Gateway(DOWN, distance=distance), Gateway(1000), Gateway(1000)], 100)
    assert (first.dials, second.dials, third.dials) == ([0], [start], [])


def test_no_other_gateway_is_dialled_or_logged_in_to_while_a_person_is_waited_for():
    assert keep([Gateway(1000, login=30), Gateway(1000)], 100)[1].dials == []
    first, second = keep([Gateway(1000, distance=1.5, login=30), Gateway(1000, distance=1)], 100)
    assert (first.logins, second.dials, second.logins) == ([1.5], [1], [])
    _, second = keep([Gateway(LoginRefused("No."), distance=1.5, login=30), Gateway(1000, distance=1)], 100)
    assert second.logins == [31.5]


def test_the_tunnel_stays_with_the_gateway_that_works():
    first, second = keep([Gateway(DOWN, 1000), Gateway(10, 10, DOWN)], 100)
    assert (first.dials, second.dials) == ([0, 20], [0, 10, 20])


def test_each_gateway_has_its_own_retries_so_a_silent_one_holds_up_no_other():
    _, second = keep([Gateway(DOWN, distance=10), Gateway(10, DOWN)], 100, client_at=20)
    assert second.gaps[:6] == about(10, 1, 2, 4, 12, 12)


def test_only_what_is_final_takes_a_gateway_out_and_the_last_error_has_every_cause(caplog):
    changed, rejecting = Gateway(HostKeyError("Changed."), name="a"), Gateway(AuthError("No key."))
    keep([changed, rejecting, Gateway(10, DOWN)], 700)
    assert (changed.dials, rejecting.dials) == ([0], about(0, 600))
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == [
        "Changed.\nThat gateway is not tried again."
    ]
    with pytest.raises(HostKeyError, match=r"\na: Changed\.\nc: Wrong\.$"):
        keep([Gateway(HostKeyError("Changed."), name="a"), Gateway(10, LoginRefused("Wrong."), name="c")], 100)


def test_dials_beside_a_silent_link_are_paced_like_any_others():
    assert keep(Gateway(1000, DOWN), 35, silent_at=10).gaps == about(10, 1, 2, 4, 12)


def test_none_is_made_after_a_login_that_needed_a_person_or_repeated_after_a_refusal():
    attended = Gateway(1000, needs_person=True)
    assert [each.dials for each in keep([attended, Gateway(1000)], 100, silent_at=10)] == [[0], []]
    assert keep(Gateway(90, LoginRefused("No."), 1000), 100, silent_at=10).dials == [0, 10, 90]


@pytest.mark.parametrize("hold", [0, 30])
def test_on_demand_it_dials_only_while_a_client_waits(hold):
    assert keep(Gateway(DOWN), 100, on_demand=True).dials == []
    dials = keep(Gateway(DOWN), 1000, client_at=10, hold=hold, on_demand=True).dials
    assert dials[0] == 10 and dials[-1] <= 10 + hold and len(dials) == (5 if hold else 1)
    assert keep(Gateway(5), 100, client_at=10, hold=hold, on_demand=True).dials == [10]


def test_on_demand_a_later_client_gets_every_gateway_back_into_the_race():
    first, _ = keep([Gateway(DOWN), Gateway(DOWN, distance=100)], 50, client_at=[1, 20], hold=2, on_demand=True)
    assert any(20 <= time <= 22 for time in first.dials) and not any(5 < time < 20 for time in first.dials)
