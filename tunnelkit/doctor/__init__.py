"""`tunnelkit doctor`: walking the way to a gateway and its targets step by step, to find the steps that fail.

examination.py chooses between a running tunnel and a login. hops.py logs in and reports each hop's steps, forwards.py
checks listeners and targets over a `TunnelHandle` of either kind, routes.py does the same for routes, and steps.py
has what they report.
"""
