"""From a gateway's name to one link: ssh_config, host trust, login and dialling."""
