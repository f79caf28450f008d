"""The far end: the process on the gateway that holds the connections to targets. docs/resume.md says what it does.

It is sent to the gateway, so it must run on Python 3.8 with only the standard library and the modules that
`launch.SHIPPED` lists.
"""
