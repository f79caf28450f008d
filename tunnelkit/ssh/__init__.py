"""Everything between a gateway's name and one logged-in link: ssh_config, host trust, the login and the dial.

A dial goes through these parts in order:

1. `chain` turns a plan into a list of hops, each with its own settings from `ssh_config`. `config_forwards` adds the
   forwards that ssh_config asks for.
2. `gateway` is the entry point. It waits until `pace` allows a dial to the hosts that `contact` names, and keeps what
   each hop's last dial taught it in a `memory`. Dials that race take `turns` to log in. `pace` learns of other
   processes' dials from the `journal`.
3. `dial` makes one attempt at one hop. `carrier` opens what the bytes travel on: a socket, a channel of the hop before,
   or a ProxyCommand from `proxy`, which may borrow the `terminal`. `algorithms` and `supplies` hold what it may offer.
4. `client` answers asyncssh's callbacks. It has `trust` judge the host's key, and only then lets `login` send anything.
   `clock` limits the time that this takes, `notices` passes on what the server says, and `failures` words the errors.
5. The result is a `link`, whose `wire` watches the connection underneath, and whose `throttle` tells channels when
   they may write. `agent_filter` guards a forwarded agent.

`program` runs every helper program, and `asyncssh_compat` holds every use of asyncssh's private names.
"""
