"""Values that every layer shares, and the rules for parsing and showing them. Nothing here touches the network.

addresses.py has the grammar of gateways and forwards, routes.py that of routes, and patterns.py ssh's wildcards.
status.py and events.py have what a tunnel reports and asks, and questions.py does the asking. names.py checks names and
suggests near ones, secrets.py keeps keys and passwords out of messages, and account.py says who the user is.
"""
