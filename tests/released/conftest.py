from tests.lab.named import cli, own_folder, state_folder, write_file  # noqa: F401
