"""Settings and their sources, which together give a `Plan`: everything that says which tunnel is wanted.

settings.py defines each setting once, with the declarations of setting.py and the parsers of values.py. A setting can
be given as an argument, as a variable (environment.py) or in tunnelkit.toml, which project.py finds, document.py parses
and file.py checks. Each of these sources gives a layer (layers.py), and sources.py picks the winners to make a plan
(plan.py). sidecar.py makes the plan of a process that has only its environment.

project.py, document.py, environment.py and values.py do not import pydantic, so `ls` and `wait` start without it.
"""
