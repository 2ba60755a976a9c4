from flashgcg.cli.main import main

main()
