from tests.lab.named import background, cli, own_folder, state_folder, write_file  # noqa: F401
