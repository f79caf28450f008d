from tunnelkit_cli.main import main

main()
