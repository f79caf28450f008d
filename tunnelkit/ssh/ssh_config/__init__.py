"""The ssh_config resolver: what `ssh -G HOST` would say, for the settings that concern a tunnel.

It follows OpenSSH's rules, and tests compare it with real ssh. docs/ssh-config.md lists the deliberate differences.

`resolver` is the entry point. `syntax` splits text into lines and words. `keywords` is the table that gives each line's
keyword a parser, from `values`, `forwards` or `match`. `reader` follows Host, Match and Include, and gathers the lines
that apply in a `host_options.HostOptions`. `canonicalisation` completes the host's name between the two passes.
`host_config` then expands what was gathered, with `tokens` and `shell`, into the resulting `HostConfig`.

Only `system` opens files, only `match_exec` runs commands, and only `network` looks up names or interfaces. `places`
has the paths that differ by system. `aliases` lists the hosts for the shell's completion, and loads none of the
resolver but `system` and `syntax`, so that a Tab is answered quickly.
"""
