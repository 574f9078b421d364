from modeldrop.cli.main import main

main()
