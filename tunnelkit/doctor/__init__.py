"""`tunnelkit doctor`: trying each step of connecting to a gateway and its targets, to find the steps that fail.

examination.py decides whether to use a running tunnel or to log in. hops.py logs in, and reports the steps for each
jump host and gateway. forwards.py checks listeners and targets through a `TunnelHandle`, whether of the running tunnel
or of that login, and routes.py does the same for routes. steps.py defines the `Step` that they all report.
"""
